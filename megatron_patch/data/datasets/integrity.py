"""Notices shards that change while they are read, and samples that are not what was written."""

import functools
import itertools
import os
import time
import zlib
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from megatron_patch.data.datasets.stored import Shard
from megatron_patch.data.energon.internals import EPath
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.shards import checksums
from megatron_patch.data.shards.format import RECORD_MEMBER
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError

_REMOTE_SECONDS = 60  # between two requests about one shard
_CHECKSUM_FILES_KEPT = 1024  # of at most 80 kB


class _State(NamedTuple):
    size: int
    modified: float
    inode: int = 0
    changed: int = 0

    def is_same_file(self, other: "_State") -> bool:
        # Some mounts renumber inodes, and chmod moves the time of change. Only another file differs in both.
        return self[:2] == other[:2] and (self.inode == other.inode or self.changed == other.changed)


class ShardWatch:
    """Make it when the dataset is opened, and ask it after each read."""

    def __init__(self, paths: Mapping[str, EPath]) -> None:
        self._paths = {name: path if _is_remote(path) else str(path) for name, path in paths.items()}
        self._opened = {name: _state(path) for name, path in self._paths.items()}
        self._asked_at: dict[str, float] = {}

    def check(self, shard: str) -> None:
        if isinstance(self._paths[shard], EPath):
            if time.monotonic() < self._asked_at.get(shard, -_REMOTE_SECONDS) + _REMOTE_SECONDS:
                return
            self._asked_at[shard] = time.monotonic()
        self._compare(shard)

    def check_all(self) -> None:
        for shard in self._paths:
            self._compare(shard)

    def _compare(self, shard: str) -> None:
        opened, now = self._opened[shard], _state(self._paths[shard])
        if opened and not (now and now.is_same_file(opened)):
            raise UserError(
                f"{self._paths[shard]} was {'changed or replaced' if now else 'removed'} while it was being read. "
                "Put the dataset back as it was, and run the command again."
            )


def _is_remote(path: EPath) -> bool:
    return "://" in str(path)


def _state(path: str | EPath) -> _State | None:
    try:
        if isinstance(path, EPath):
            remote = path.stat()
            return _State(remote.content_length, remote.last_modified.timestamp())
        local = os.stat(path)  # noqa: PTH116 (it is called for every sample)
        return _State(local.st_size, local.st_mtime_ns, local.st_ino, local.st_ctime_ns)
    except OSError:
        return None


class Checksums:
    """Those of one split, by a sample's index. Shards that have none pass."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.count for shard in shards)]
        self._read = functools.lru_cache(_CHECKSUM_FILES_KEPT)(self._read_file)

    def check_files(self) -> None:
        """Finds one that was not copied along now, rather than hours into a run."""
        for shard in self._shards:
            path = _checksum_file(shard)
            if shard.checksum is not None and not (
                path.is_file() and path.size() == shard.count * checksums.ENTRY.size
            ):
                raise _unusable(shard)

    def check_record(self, index: int, key: str, files: Mapping[str, bytes]) -> None:
        shard, stored = self._entry(index)
        if stored and zlib.crc32(files.get(RECORD_MEMBER, b"")) != stored[0]:
            raise Skip("damaged", f"the record {key} in {shard.path} is damaged: it does not match its checksum")

    def check_media(self, index: int, files: Mapping[str, bytes]) -> None:
        shard, stored = self._entry(index)
        media = ((name, content) for name, content in files.items() if name != RECORD_MEMBER)
        if stored and checksums.of_media({name: zlib.crc32(content) for name, content in media}) != stored[1]:
            raise MediaError("is damaged: it does not match its checksum", f"in {shard.path}")

    def _entry(self, index: int) -> tuple[Shard, tuple[int, int] | None]:
        number = bisect_right(self._starts, index) - 1
        if (shard := self._shards[number]).checksum is None:
            return shard, None
        offset = (index - self._starts[number]) * checksums.ENTRY.size
        return shard, checksums.ENTRY.unpack_from(self._read(number), offset)

    def _read_file(self, number: int) -> bytes:
        shard = self._shards[number]
        try:
            content = _checksum_file(shard).read_bytes()
        except OSError:
            raise _unusable(shard) from None
        if zlib.crc32(content) != shard.checksum:
            raise _unusable(shard)
        return content


def _checksum_file(shard: Shard) -> EPath:
    return shard.path.parent / (shard.path.name + checksums.SUFFIX)


def _unusable(shard: Shard) -> UserError:
    return UserError(
        f"{_checksum_file(shard)} is missing or damaged, or belongs to other shards. Copy or shard the dataset again."
    )
