"""One split of a dataset as it lies in storage, before any sample is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_patch.data.datasets.foreign import ReadSample
from megatron_patch.data.energon.internals import EPath
from megatron_patch.data.shards.format import Part


@dataclass(frozen=True)
class Shard:
    name: str
    path: EPath
    indexed_as: EPath  #: the offsets are in this path plus ".idx"; it is `path`, unless they are kept elsewhere
    count: int
    checksum: int | None = None  #: of the file with its samples' checksums, if it has one


@dataclass(frozen=True)
class Stored:
    name: str
    root: EPath
    shards: list[Shard]
    read: ReadSample | None  #: None for shards of ours, which hold records
    settings: str = ""  #: whatever decides how `read` reads
    is_pai: bool = False
    excluded: frozenset[str] = frozenset()  #: samples, as "shard/key"
    subflavors: Mapping[str, Any] = field(default_factory=dict)
    parts: Sequence[Part] = ()
