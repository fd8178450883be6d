"""What Energon has opened or loaded, in the terms in which our own loader reads the same files."""

from dataclasses import replace

from megatron.energon import (
    BaseWebdatasetFactory,
    CaptioningSample,
    CrudeSample,
    InterleavedSample,
    Sample,
    TextSample,
    VQASample,
)

from megatron_patch.data.datasets.decoding import Files, plain
from megatron_patch.data.datasets.energon import energon_split, with_checksums
from megatron_patch.data.datasets.foreign import record_of_row, skipping
from megatron_patch.data.datasets.raw_samples import read_by_suffix
from megatron_patch.data.datasets.sample_types import PAI, SAMPLE_TYPES, SampleType
from megatron_patch.data.datasets.stored import Shard, Stored
from megatron_patch.data.datasets.tar_files import TarFiles
from megatron_patch.data.energon.chatml import PaiSample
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


def self_described(factory: BaseWebdatasetFactory) -> Stored | None:
    """Our shards and crude datasets, whose files say what they are. None where it takes dataset.yaml to say that."""
    root = factory.path
    shards = [Shard(shard.name, shard.path, shard.path, shard.count) for shard in factory.shards]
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


def record_of_sample(sample: Sample, files: Files, origin: Origin, swap_red_blue: bool) -> tuple[Record, Files]:
    """With its media. `files` are those that the sample was made from, if they are known. Raises Skip."""
    sample_type = require_sample_type(type(sample), origin[1])
    with skipping(origin[0]):
        values = {field: plain(getattr(sample, field)) for field in sample_type.required + sample_type.optional}
        row = sample_type.to_row(values, sample.__key__, files)
    return record_of_row(row, origin, swap_red_blue)
