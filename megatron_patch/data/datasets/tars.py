"""WebDataset shards, read through Energon's index."""

import hashlib
import os
import struct
import tarfile
import threading
import weakref
from collections.abc import Mapping
from typing import Protocol

from megatron.energon.flavors.webdataset.itar import TarIndexReader
from megatron.energon.flavors.webdataset.itar_reader import ShardInfosITarReader
from megatron.energon.flavors.webdataset.structs import ShardInfo

from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.datasets.decoding import Files
from megatron_patch.data.datasets.stored import Stored
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError

_OPEN_SHARDS = 16
_OPEN_DATASETS = 8  # for each thread, so that a blend of hundreds stays within the limit on open files
_READS_PER_OPENING = 10_000  # tarfile remembers every header that it reads until the file is closed
_FINGERPRINT_RECORDS = 256
_FINGERPRINT_MEDIA = 8

_recent = threading.local()


class SampleFormat(Protocol):
    """How a sample's files become a record and its media. `record` raises Skip for a bad sample."""

    @property
    def record_files(self) -> frozenset[str] | None:
        """The files that `record` needs; None means all of them."""

    @property
    def identity(self) -> str:
        """Differs where the same files would be read differently."""

    def record(self, key: str, files: Files, origin: tuple[str, str, int]) -> Record:
        """`origin` is the id, source and row for a sample that stores none."""

    def members(self, key: str, files: Files) -> Files: ...


class TarDataset(Dataset):
    def __init__(self, stored: Stored, sample_format: SampleFormat) -> None:
        self.name = stored.name
        self.media_checked = stored.read is None
        self._root = stored.root
        self._shards = [shard for shard in stored.shards if shard.count]
        self._excluded = stored.excluded
        self._format = sample_format
        self._size = sum(shard.count for shard in stored.shards)
        self._local = threading.local()

    def __len__(self) -> int:
        return self._size

    def record(self, index: int) -> tuple[str, Record]:
        shard, key, files = self._read(index, self._format.record_files)
        place = f"{shard}/{key}"
        if place in self._excluded:
            raise Skip("excluded", f"split.yaml excludes {place}")
        return key, self._format.record(key, files, (place, self.name, index + 1))

    def members(self, index: int) -> Mapping[str, bytes]:
        return self._format.members(*self._read(index, None)[1:])

    def check_shards(self) -> None:
        """Finds a missing or half-copied shard now, rather than hours into a run."""
        for shard in self._shards:
            try:
                with TarIndexReader(shard.indexed_as) as offsets:
                    whole = len(offsets) == shard.count + 1 and offsets[shard.count] <= shard.path.size()
            except OSError as error:
                raise self._unreadable(error) from None
            if not whole:
                raise self._unreadable(f"{shard.name} does not match its index")

    def fingerprint(self) -> str:
        """Covers every shard's size and count and the content of evenly spaced samples, since all would take hours."""
        try:
            digest = hashlib.sha256(repr([(shard.count, shard.path.size()) for shard in self._shards]).encode())
        except OSError as error:
            raise self._unreadable(error) from None
        digest.update(os.fsencode("\n".join([self._format.identity, *sorted(self._excluded)])))
        small = self._format.record_files or frozenset({"json", "txt"})
        for samples, wanted in ((_FINGERPRINT_RECORDS, small), (_FINGERPRINT_MEDIA, None)):
            for index in sorted({number * self._size // samples for number in range(samples)}):
                for _, content in sorted(self._read(index, wanted)[2].items()):
                    digest.update(content)
        return digest.hexdigest()[:32]

    def _read(self, index: int, wanted: frozenset[str] | None) -> tuple[str, str, dict[str, bytes]]:
        """The shard's name, the key and the files."""
        reader = self._reader()
        reader.part_filter = None if wanted is None else wanted.__contains__
        try:
            sample = reader[index]
        except (OSError, ValueError, TypeError, IndexError, struct.error, tarfile.TarError) as error:
            raise self._unreadable(error) from None
        files = {name: content for name, content in sample.items() if isinstance(content, bytes)}
        return sample["__shard__"], sample["__key__"], files

    def _reader(self) -> ShardInfosITarReader:
        local = self._local
        if getattr(local, "pid", None) != os.getpid():
            # An inherited reader shares its file offsets with the parent, and even closing it could move them.
            local.inherited = getattr(local, "reader", None)
            infos = [ShardInfo(name=shard.name, path=shard.indexed_as, count=shard.count) for shard in self._shards]
            local.reader = ShardInfosITarReader(self._root, infos, itar_cache_size=_OPEN_SHARDS)
            paths = {shard.name: shard.path for shard in self._shards}  # it expects each index beside its tar
            local.reader.tar_filepaths = [paths[name] for name in local.reader.tar_filenames]
            local.pid, local.reads = os.getpid(), 0
        local.reads += 1
        if local.reads % _READS_PER_OPENING == 0:
            local.reader.close()
        _note_use(local.reader)
        return local.reader

    def _unreadable(self, error: Exception | str) -> UserError:
        return UserError(f"A shard of {self._root} is missing or damaged ({error}). Copy or shard the dataset again.")


def _note_use(reader: ShardInfosITarReader) -> None:
    """Closes the files of the reader that was used longest ago. It opens them again when it needs them."""
    if getattr(_recent, "pid", None) != os.getpid():
        _recent.pid, _recent.readers = os.getpid(), weakref.WeakKeyDictionary()
    readers = _recent.readers
    readers[reader] = readers.pop(reader, None)
    if len(readers) > _OPEN_DATASETS:
        oldest = next(iter(readers))
        del readers[oldest]
        oldest.close()
        indexes = oldest.cached_offset_reader.tar_index_reader_cache  # which `close` leaves open
        while indexes:
            indexes.popitem()[1].tar_index_reader.close()
