"""Writes samples to WebDataset tar files, and notes where each member lies."""

import io
import os
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from megatron_patch.data.shards.samples import MediaFile, Members
from megatron_patch.errors import UserError

SHARD_SAMPLES = 10_000
SHARD_BYTES = 2**30


class SampleSpan(NamedTuple):
    key: str
    start: int
    end: int
    members: list[tuple[str, int, int]]  #: name, offset of the content, size


class SplitWriter:
    """The shards of one split, filled one after another. `on_shard` gets each finished shard's name and spans."""

    def __init__(self, root: Path, split: str, on_shard: Callable[[str, list[SampleSpan]], None]) -> None:
        self._root, self._split, self._on_shard = root, split, on_shard
        self._file: BinaryIO | None = None
        self._spans: list[SampleSpan] = []
        self.shards: list[str] = []
        self.samples = 0

    def add(self, key: str, members: Members) -> None:
        if self._file is None:
            self.shards.append(f"{self._split}-{len(self.shards):06d}.tar")
            self._file = (self._root / self.shards[-1]).open("wb", buffering=2**20)
            self._tar = tarfile.TarFile(fileobj=self._file, mode="w", format=tarfile.USTAR_FORMAT)
        start = self._tar.offset
        places = [self._add_member(key, name, content) for name, content in members.items()]
        self._spans.append(SampleSpan(key, start, self._tar.offset, places))
        self.samples += 1
        if len(self._spans) >= SHARD_SAMPLES or self._tar.offset >= SHARD_BYTES:
            self.finish_shard()

    def finish_shard(self) -> None:
        if self._file is not None:
            self._tar.close()
            self.close()
            self._on_shard(self.shards[-1], self._spans)
            self._spans = []

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _add_member(self, key: str, name: str, content: bytes | MediaFile) -> tuple[str, int, int]:
        header = tarfile.TarInfo(f"{key}.{name}")  # with no owner or time, so that equal inputs give equal shards
        header.size = len(content) if isinstance(content, bytes) else content.size
        offset = self._tar.offset + tarfile.BLOCKSIZE  # a USTAR header is one block
        with io.BytesIO(content) if isinstance(content, bytes) else _open_unchanged(content) as data:
            self._tar.addfile(header, data)
        return name, offset, header.size


def _open_unchanged(media: MediaFile) -> BinaryIO:
    try:
        file = media.path.open("rb")
    except OSError as error:
        raise UserError(f"{media.path} could be read at first, but not now: {error.strerror}. Run again.") from None
    status = os.fstat(file.fileno())
    if (status.st_size, status.st_mtime_ns) != (media.size, media.modified_ns):
        file.close()
        raise UserError(f"{media.path} changed after it was checked. Run again when nothing is writing to it.")
    return file
