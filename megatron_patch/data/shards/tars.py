"""Writes samples to WebDataset tar files, and notes where each member lies."""

import os
import shutil
import tarfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from megatron_patch.data.shards import checksums
from megatron_patch.errors import UserError

SHARD_SAMPLES = 10_000
SHARD_BYTES = 2**30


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
            (self._root / (self.shards[-1] + checksums.SUFFIX)).write_bytes(self._sums)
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
