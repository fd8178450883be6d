"""The files of WebDataset samples, read through Energon's index and checked for change and damage."""

import functools
import itertools
import os
import struct
import threading
import time
import zlib
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megatron_patch.data.datasets.base import spaced_indices
from megatron_patch.data.datasets.fetched import Fetched
from megatron_patch.data.datasets.foreign import ReadSample
from megatron_patch.data.datasets.store import SMALL_READ, in_store
from megatron_patch.data.datasets.tar_reader import TarReader, read_in_pages
from megatron_patch.data.energon.internals import READ_ERRORS, EPath, ShardInfo, TarIndexReader
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.shards.format import CHECKSUM_SUFFIX, CHECKSUMS, RECORD_MEMBER, SplitPart, media_checksum
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError

_NAMED_SAMPLES = 64
_REMOTE_SECONDS = 60  # between two requests about one shard
_CHECKSUM_FILES_KEPT = 1024  # of at most 80 kB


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
    parts: Sequence[SplitPart] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)  #: as the marker lists them


class TarFiles:
    def __init__(self, stored: Stored) -> None:
        self.samples = sum(shard.count for shard in stored.shards)
        self.is_remote = in_store(stored.root)
        self._root, self._holds_records = stored.root, stored.read is None
        self._shards = [shard for shard in stored.shards if shard.count]
        self._watch = ShardWatch({shard.name: shard.path for shard in self._shards})
        self._local = threading.local()

    def read(
        self, index: int, wanted: Callable[[str, int], bool], names: Collection[str] | None
    ) -> tuple[str, str, dict[str, bytes]]:
        """The shard's name, the key, and the files whose name and size are wanted. `names` has all that may be."""
        reader = self._reader()
        reader.choose(wanted)
        sample = self._watch.read(self._root, lambda: self._sample(reader, index, names))
        files = {name: content for name, content in sample.items() if isinstance(content, bytes)}
        return sample["__shard__"], sample["__key__"], files

    def fetched(self, index: int) -> Fetched | None:
        return self._reader().fetched(index) if self.is_remote else None

    def sampled_names(self) -> set[str]:
        """What follows the key in the file names of evenly spaced samples. No content is read."""
        names: set[str] = set()

        def note(name: str, size: int) -> bool:
            names.add(name)
            return False

        self.check_shards()
        for index in spaced_indices(_NAMED_SAMPLES, self.samples):
            self.read(index, note, ())
        return names

    def check_shards(self) -> None:
        """Finds a missing or half-copied shard now, rather than hours into a run."""
        for shard in self._shards:
            try:
                with TarIndexReader(shard.indexed_as) as offsets:
                    whole = len(offsets) == shard.count + 1 and offsets[shard.count] <= shard.path.size()
            except OSError as error:
                raise unreadable(self._root, error) from None
            if not whole:
                raise unreadable(self._root, f"{shard.name} does not match its index")

    def sizes(self) -> list[tuple[int, int]]:
        """Each shard's samples and bytes."""
        try:
            return [(shard.count, shard.path.size()) for shard in self._shards]
        except OSError as error:
            raise unreadable(self._root, error) from None

    def _sample(self, reader: TarReader, index: int, names: Collection[str] | None) -> Any:
        if self._holds_records and names == {RECORD_MEMBER}:
            first = reader.sample(index, whole=False, first_only=True)
            if first and RECORD_MEMBER in first:  # as we write them; in a store each further header takes a request
                return first
        return reader.sample(index, whole=names is None)

    def _reader(self) -> TarReader:
        if not hasattr(self._local, "reader"):
            infos = [ShardInfo(name=shard.name, path=shard.indexed_as, count=shard.count) for shard in self._shards]
            tars = {shard.name: shard.path for shard in self._shards}
            self._local.reader = TarReader(self._root, infos, tars, self._watch.opened)
        return self._local.reader


def unreadable(root: object, error: Exception | str) -> UserError:
    return UserError(f"A shard of {root} is missing or damaged ({error}). Copy or shard the dataset again.")


class _State(NamedTuple):
    size: int
    modified: float
    inode: int = 0
    changed: int = 0
    tag: str | None = None  #: an object store's, which tells what was fetched of two versions apart

    def is_same_file(self, other: "_State") -> bool:
        # Some mounts renumber inodes, and chmod moves the time of change. Only another file differs in both.
        return self[:2] == other[:2] and (self.inode == other.inode or self.changed == other.changed)


class ShardWatch:
    """Notices shards that change while they are read. Make it when the dataset is opened."""

    def __init__(self, paths: Mapping[str, EPath]) -> None:
        self._paths = {name: path if _is_remote(path) else str(path) for name, path in paths.items()}
        self.opened = {name: _state(path) for name, path in self._paths.items()}
        self._asked_at: dict[str, float] = {}

    def read(self, root: EPath, read_sample: Callable[[], Any]) -> Any:
        """A reader's raw sample, which is None if split.yaml excludes it."""
        try:
            sample = read_sample()
        except READ_ERRORS as error:
            for shard in self._paths:
                self._compare(shard)
            raise unreadable(root, error) from None
        if sample is not None:
            self._check(sample["__shard__"])
        return sample

    def _check(self, shard: str) -> None:
        if isinstance(self._paths[shard], EPath):
            if time.monotonic() < self._asked_at.get(shard, -_REMOTE_SECONDS) + _REMOTE_SECONDS:
                return
            self._asked_at[shard] = time.monotonic()
        self._compare(shard)

    def _compare(self, shard: str) -> None:
        opened, now = self.opened[shard], _state(self._paths[shard])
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
            return _State(remote.content_length, remote.last_modified.timestamp(), tag=remote.etag)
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
            path, size = _checksum_file(shard), shard.count * CHECKSUMS.size
            if shard.checksum is not None and not (path.is_file() and path.size() == size):
                raise _unusable(shard)

    def check_record(self, index: int, key: str, files: Mapping[str, bytes]) -> None:
        if shard := self._differs(index, 0, lambda: zlib.crc32(files.get(RECORD_MEMBER, b""))):
            raise Skip("damaged", f"the record {key} in {shard.path} is damaged: it does not match its checksum")

    def check_media(self, index: int, files: Mapping[str, bytes]) -> None:
        media = ((name, content) for name, content in files.items() if name != RECORD_MEMBER)
        if shard := self._differs(index, 1, lambda: media_checksum({name: zlib.crc32(each) for name, each in media})):
            raise MediaError("is damaged: it does not match its checksum", f"in {shard.path}")

    def _differs(self, index: int, column: int, compute: Callable[[], int]) -> Shard | None:
        """The sample's shard, if it stores another checksum."""
        number = bisect_right(self._starts, index) - 1
        if (shard := self._shards[number]).checksum is None:
            return None
        offset, found = (index - self._starts[number]) * CHECKSUMS.size, compute()
        if in_store(shard.path) and shard.count * CHECKSUMS.size > SMALL_READ:
            # The whole file may be larger than the sample. It is only fetched to tell which of the two is damaged.
            with suppress(OSError, struct.error):
                entry = read_in_pages(_checksum_file(shard), offset, CHECKSUMS.size, shard.checksum)
                if CHECKSUMS.unpack(entry)[column] == found:
                    return None
        return None if CHECKSUMS.unpack_from(self._read(number), offset)[column] == found else shard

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
    return shard.path.parent / (shard.path.name + CHECKSUM_SUFFIX)


def _unusable(shard: Shard) -> UserError:
    return UserError(
        f"{_checksum_file(shard)} is missing or damaged, or belongs to other shards. Copy or shard the dataset again."
    )
