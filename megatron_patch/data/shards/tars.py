"""Writes samples to WebDataset tars, and Energon's index and metadata from the offsets at which it put them.

Energon's own `prepare_dataset` would read every shard again, and waits for ever if one of its workers dies.
"""

import json
import os
import shutil
import tarfile
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import yaml

from megatron_patch.data.shards.format import CHECKSUM_SUFFIX, META, RECORD_MEMBER, SPLITS
from megatron_patch.errors import UserError

SHARD_SAMPLES = 10_000
SHARD_BYTES = 2**30
# A sample type of Energon's own, so that its tools read the dataset without this package.
_DATASET_YAML = {
    "sample_type": {"__module__": "megatron.energon", "__class__": "TextSample"},
    "field_map": {"text": RECORD_MEMBER},
}


class MediaFile(NamedTuple):
    """A checked file. The writer copies it from disk, so that its bytes need not pass between processes."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int  #: which no copy can carry over

    @classmethod
    def at(cls, path: Path) -> "MediaFile":
        status = path.stat()
        return cls(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class TarSample(NamedTuple):
    key: str
    members: list[tuple[str, bytes, bytes | MediaFile]]  #: name, tar header, content
    checksums: bytes


class SampleSpan(NamedTuple):
    key: str
    start: int
    end: int
    members: list[tuple[str, int, int]]  #: name, offset of the content, size


def tar_sample(key: str, contents: Mapping[str, bytes | MediaFile], sums: bytes) -> TarSample:
    """Workers make the headers, which would otherwise take half the time of the one process that writes."""
    members = []
    for name, content in contents.items():
        header = tarfile.TarInfo(f"{key}.{name}")  # with no owner or time, so that equal inputs give equal shards
        header.size = len(content) if isinstance(content, bytes) else content.size
        members.append((name, header.tobuf(tarfile.USTAR_FORMAT), content))
    return TarSample(key, members, sums)


class SplitWriter:
    """The shards of one split, filled one after another. `on_shard` gets each finished shard's name and spans."""

    def __init__(self, root: Path, split: str, on_shard: Callable[[str, list[SampleSpan]], None]) -> None:
        self._root, self._split, self._on_shard = root, split, on_shard
        self._file: BinaryIO | None = None
        self._spans: list[SampleSpan] = []
        self._sums = bytearray()
        self.shards: list[str] = []
        self.checksums: dict[str, int] = {}  #: of each shard's file of checksums
        self.samples = 0

    def add(self, sample: TarSample) -> None:
        if self._file is None:
            self.shards.append(f"{self._split}-{len(self.shards):06d}.tar")
            self._file = (self._root / self.shards[-1]).open("wb", buffering=2**20)
        start = offset = self._spans[-1].end if self._spans else 0
        places = []
        for name, header, content in sample.members:
            offset += self._file.write(header)
            size = self._file.write(content) if isinstance(content, bytes) else _copy(content, self._file)
            places.append((name, offset, size))
            offset += size + self._file.write(bytes(-size % tarfile.BLOCKSIZE))
        self._spans.append(SampleSpan(sample.key, start, offset, places))
        self._sums += sample.checksums
        self.samples += 1
        if len(self._spans) >= SHARD_SAMPLES or offset >= SHARD_BYTES:
            self.finish_shard()

    def finish_shard(self) -> None:
        if self._file is not None:
            self._file.write(bytes(2 * tarfile.BLOCKSIZE))  # the end of a tar archive
            self.close()
            self._on_shard(self.shards[-1], self._spans)
            (self._root / (self.shards[-1] + CHECKSUM_SUFFIX)).write_bytes(self._sums)
            self.checksums[self.shards[-1]] = zlib.crc32(self._sums)
            self._spans, self._sums = [], bytearray()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _copy(media: MediaFile, shard: BinaryIO) -> int:
    try:
        file = open(media.path, "rb", buffering=0)  # noqa: PTH123, SIM115
    except OSError as error:
        raise UserError(f"{media.path} could be read at first, but not now: {error.strerror}. Run again.") from None
    with file:
        shutil.copyfileobj(file, shard)
        if (file.tell(), os.fstat(file.fileno()).st_mtime_ns) != (media.size, media.modified_ns):
            raise UserError(f"{media.path} changed after it was checked. Run again when nothing is writing to it.")
    return media.size


class EnergonIndex:
    """Energon takes seconds to import, so it is not imported until a shard is complete."""

    def __init__(self, root: Path) -> None:
        self._root, self._meta = root, root / META
        self._database: Any = None
        self._counts: dict[str, int] = {}  # a shard's place here is its id in the database

    def add_shard(self, name: str, spans: Sequence[SampleSpan]) -> None:
        from megatron_patch.data.energon import internals as energon

        with energon.TarIndexWriter(energon.EPath(self._root / name)) as offsets:
            for offset in (*(span.start for span in spans), spans[-1].end):
                offsets.append(offset)
        samples, members = [], []
        for index, (key, start, end, places) in enumerate(spans):
            sample: dict[str, Any] = {"tar_file_id": len(self._counts), "sample_index": index}
            samples.append(energon.IndexSample(**sample, sample_key=key, byte_offset=start, byte_size=end - start))
            for member, at, size in places:
                members.append(
                    energon.IndexSamplePart(**sample, part_name=member, content_byte_offset=at, content_byte_size=size)
                )
        self._database = self._database or energon.SqliteIndexWriter(energon.EPath(self._meta / "index.sqlite"))
        self._database.append_samples(samples)
        self._database.append_parts(members)
        self._counts[name] = len(spans)

    def finish(self, shards: Mapping[str, list[str]]) -> None:
        from megatron.energon import __version__

        self._database.close()
        splits = {"split_parts": {split: shards.get(split, []) for split in SPLITS}, "exclude": []}
        info = {"energon_version": __version__, "shard_counts": self._counts}
        (self._meta / "index.uuid").write_text(str(uuid.uuid4()))
        (self._meta / "split.yaml").write_text(yaml.safe_dump(splits, sort_keys=False))
        (self._meta / "dataset.yaml").write_text(yaml.safe_dump(_DATASET_YAML, sort_keys=False))
        (self._meta / ".info.json").write_text(json.dumps(info, indent=2))  # last: Energon knows a dataset by it

    def close(self) -> None:
        """Lets go of an unfinished database."""
        if self._database is not None and self._database.db is not None:
            self._database.db.close()
