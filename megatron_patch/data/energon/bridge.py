"""Lets a task encoder under Energon's own loaders read the same files in the same way as our loader does."""

import json
import multiprocessing
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron.energon import (
    BaseWebdatasetFactory,
    CaptioningSample,
    CrudeSample,
    InterleavedSample,
    Sample,
    SampleDecoder,
    TextSample,
    VQASample,
)

from megatron_patch.data.datasets.energon import energon_split, with_checksums
from megatron_patch.data.datasets.foreign import Files, decode_file, plain, record_of_row, skipping
from megatron_patch.data.datasets.sample_types import PAI, SAMPLE_TYPES, SampleType, read_by_suffix
from megatron_patch.data.datasets.store import in_store, through_store
from megatron_patch.data.datasets.tar_files import Shard, ShardWatch, Stored, TarFiles
from megatron_patch.data.datasets.tar_reader import TarReader
from megatron_patch.data.energon.chatml import PaiSample
from megatron_patch.data.energon.internals import ITarReader, RawSample, ShardInfo, ShardInfosITarReader
from megatron_patch.data.record import Record
from megatron_patch.data.shards.format import read_marker
from megatron_patch.data.sources.finishing import Origin
from megatron_patch.errors import UserError

_BY_CLASS = {
    VQASample: SAMPLE_TYPES["VQA"],
    CaptioningSample: SAMPLE_TYPES["Captioning"],
    InterleavedSample: SAMPLE_TYPES["Interleaved"],
    TextSample: SAMPLE_TYPES["Text"],
    PaiSample: PAI,
}
_CAPACITY = 2**16  # of SharedCounts, in bytes of JSON; the names come from our source, and are a few dozen


def self_described(factory: BaseWebdatasetFactory) -> Stored | None:
    """Our shards and crude datasets, whose files say what they are. None where it takes dataset.yaml to say that."""
    root = through_store(factory.path)
    shards = [Shard(shard.name, path := through_store(shard.path), path, shard.count) for shard in factory.shards]
    stored = Stored(root.name, root, shards, None)
    if marker := read_marker(root):
        train = energon_split(root, "train", None, None)  # Energon does not keep the name of the split
        shards = with_checksums(shards, marker)
        return replace(stored, shards=shards, parts=train.parts if train.shards == shards else ())
    if factory.__sample_type__ is CrudeSample:
        return read_by_suffix(stored, TarFiles(stored).sampled_names())
    return None


def require_sample_type(kind: type, dataset: str) -> SampleType:
    for known, sample_type in _BY_CLASS.items():
        if issubclass(kind, known):
            return sample_type
    raise UserError(
        f"{dataset} has samples of the type {kind.__name__}, which cannot be trained on. Describe it with VQASample, "
        "CaptioningSample, InterleavedSample or TextSample, or as a CrudeWebdataset whose cooker makes a ChatMLSample."
    )


def record_of_sample(
    sample: Sample, files: Files, origin: Origin, swap_red_blue: bool, bit_depth: int | None
) -> tuple[Record, Files]:
    """With its media. `files` are those that the sample was made from, if they are known. Raises Skip."""
    sample_type = require_sample_type(type(sample), origin[1])
    with skipping(origin[0]):
        values = {field: plain(getattr(sample, field)) for field in sample_type.required + sample_type.optional}
        row = sample_type.to_row(values, sample.__key__, files)
    return record_of_row(row, origin, swap_red_blue, bit_depth)


class PlainDecoder(SampleDecoder):
    """Energon's own runs whatever a pickle names, and drops EXIF rotation. Here images and videos stay bytes."""

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        files = {name: content for name, content in sample.items() if isinstance(content, bytes)}
        with skipping(sample["__key__"]):
            return sample | {name: decode_file(name, content) for name, content in files.items()}

    def config(self) -> dict[str, Any]:
        return {"decoder": type(self).__name__}


class WatchedReader:
    """One of Energon's tar readers, made to stop at a shard that has changed or cannot be read."""

    def __init__(self, reader: ITarReader) -> None:
        root = through_store(reader.base_path)
        paths = dict(zip(reader.tar_filenames, map(through_store, reader.tar_filepaths), strict=True))
        self._reader, self._watch = reader, ShardWatch(paths)
        if in_store(root) and isinstance(reader, ShardInfosITarReader):  # and not that of a join
            shards = [ShardInfo(name=each.name, path=paths[each.name], count=each.count) for each in reader.shard_infos]
            self._reader = TarReader(root, shards, paths, self._watch.opened)
            self._reader.part_filter, self._reader.sample_filter = reader.part_filter, reader.sample_filter

    def __getitem__(self, index: int) -> RawSample | None:
        return self._watch.read(self._reader.base_path, lambda: self._reader[index])

    def __len__(self) -> int:
        return len(self._reader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_reader"), name)


class SharedCounts:
    """Counts that Energon's workers add to and the trainer reads. Make it before the workers are forked."""

    def __init__(self) -> None:
        self._json: Any = multiprocessing.get_context("fork").Array("c", _CAPACITY)

    def read(self) -> Counter[str]:
        return Counter(json.loads(self._json.value or b"{}"))

    def add(self, counts: Mapping[str, int]) -> None:
        if counts:
            with self._json.get_lock():
                self._json.value = json.dumps(self.read() + Counter(counts)).encode()
