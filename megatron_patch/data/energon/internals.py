"""Everything that we use of Energon beyond what its top-level package exports. It is why Energon is pinned.

Before raising its version, check the names imported below, and the attributes that this file, bridge.py and
tar_reader.py touch: the tar reader's `_open_itarfile`, `_get_item_by_sample_pointer` and lists of shards, and a dataset
factory's `_decoder`, `part_filter`, `load_sample` and `subset`. We also rely on four behaviours: a restore key ends
with the sample's index, a dataset keeps the error handler that it was built with, workers are forked, and a path hands
its `fs` on to the paths that are made from it.
"""

# ruff: noqa: F401 (the rest of the package imports them from here)

import copy
import struct
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron.energon import BaseWebdatasetFactory, CrudeSample, Sample, SampleDecoder, SavableDataset, WorkerConfig
from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.config import skip_meta_re, split_name_re
from megatron.energon.flavors.webdataset.field_access import FieldAccessError
from megatron.energon.flavors.webdataset.indexing import SqliteIndexWriter
from megatron.energon.flavors.webdataset.itar import (
    ITAR_SUFFIX,
    ITarFile,
    ITarSamplePointer,
    TarIndexReader,
    TarIndexWriter,
)
from megatron.energon.flavors.webdataset.itar_reader import ITarReader, ShardInfosITarReader
from megatron.energon.flavors.webdataset.prepare import IndexSample, IndexSamplePart
from megatron.energon.flavors.webdataset.structs import DatasetSubset, ShardInfo
from megatron.energon.metadataset.metadataset_v2 import Subset

#: Each file's bytes by what follows the key's dot, beside `__key__`, `__shard__`, `__restore_key__` and `__sources__`.
type RawSample = dict[str, Any]
type ErrorHandler = Callable[[Exception, Any, Any], None]
#: What a reader raises for a tar or an index that is damaged.
READ_ERRORS = (OSError, ValueError, TypeError, IndexError, struct.error, tarfile.TarError)


def undecoded(factory: BaseWebdatasetFactory, indices: range | None = None) -> BaseWebdatasetFactory:
    """A copy that yields a RawSample with all of its files, whatever dataset.yaml maps. `indices` narrows it."""
    raw = copy.copy(factory)
    if factory.__sample_type__ is not CrudeSample:  # whose filter is the user's own
        raw.part_filter = None
    raw.load_sample = lambda sample: sample
    if indices is not None:
        raw.subset = DatasetSubset(absolute_range=(indices.start, indices.stop))
    return raw


def typed_loader(factory: BaseWebdatasetFactory, decoder: SampleDecoder) -> Callable[[RawSample], Sample]:
    """What dataset.yaml makes of a raw sample, but with this decoder even if it names another."""
    typed = copy.copy(factory)
    typed._decoder = decoder
    is_mapped = factory.part_filter or (lambda name: True)

    def load(raw: RawSample) -> Sample:
        mapped = {name: value for name, value in raw.items() if not isinstance(value, bytes) or is_mapped(name)}
        return typed.load_sample(mapped)

    return load


def wrap_readers(built: SavableDataset, wrap: Callable[[ITarReader], Any]) -> SavableDataset:
    """Replaces the tar readers in what a factory has built. A join has several, and a JSON Lines dataset none."""
    loader = built.dataset
    loader.join_readers = [wrap(each) if isinstance(each, ITarReader) else each for each in loader.join_readers]
    return built


def index_in_split(restore_key: tuple[Any, ...]) -> int:
    """Each step puts its own part of a sample's key in front of the reader's."""
    return restore_key[-1]


@contextmanager
def handling_errors(worker_config: WorkerConfig, handler: ErrorHandler) -> Iterator[None]:
    """For the datasets that are built inside the block, each of which keeps the handler that it was built with."""
    own = worker_config.global_error_handler
    worker_config.global_error_handler = handler
    try:
        yield
    finally:
        worker_config.global_error_handler = own
