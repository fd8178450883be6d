"""WebDataset shards, read through Energon's index. Its dataset.yaml, which can name code to run, is never opened."""

import hashlib
import os
import struct
import tarfile
import threading
from collections.abc import Callable, Mapping

from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.itar import TarIndexReader
from megatron.energon.flavors.webdataset.itar_reader import ShardInfosITarReader
from megatron.energon.flavors.webdataset.structs import ShardInfo

from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.record import Record
from megatron_patch.errors import UserError

#: From a sample's key and its files by extension, to its record and the media that the record names.
type Convert = Callable[[str, Mapping[str, bytes]], tuple[Record, Mapping[str, bytes]]]

_OPEN_SHARDS = 16
_READS_PER_OPENING = 10_000  # tarfile remembers every header that it reads until the file is closed
_FINGERPRINT_RECORDS = 256
_FINGERPRINT_MEDIA = 8


class TarDataset(Dataset):
    """`record_files` names the files that `convert` needs for the record alone; None means all of them."""

    def __init__(
        self, name: str, root: EPath, shards: list[ShardInfo], convert: Convert, record_files: set[str] | None = None
    ) -> None:
        self.name = name
        self._root = root
        self._shards = shards
        self._convert = convert
        self._record_files = record_files
        self._size = sum(shard.count for shard in shards)
        self._local = threading.local()

    def __len__(self) -> int:
        return self._size

    def record(self, index: int) -> tuple[str, Record]:
        key, files = self._read(index, self._record_files)
        return key, self._convert(key, files)[0]

    def members(self, index: int) -> Mapping[str, bytes]:
        return self._convert(*self._read(index, None))[1]

    def check_shards(self) -> None:
        """Finds a missing or half-copied shard now, rather than hours into a run."""
        for shard in self._shards:
            try:
                with TarIndexReader(shard.path) as offsets:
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
        for samples, wanted in ((_FINGERPRINT_RECORDS, self._record_files), (_FINGERPRINT_MEDIA, None)):
            for index in sorted({number * self._size // samples for number in range(samples)}):
                for _, content in sorted(self._read(index, wanted)[1].items()):
                    digest.update(content)
        return digest.hexdigest()[:32]

    def _read(self, index: int, wanted: set[str] | None) -> tuple[str, dict[str, bytes]]:
        reader = self._reader()
        reader.part_filter = None if wanted is None else wanted.__contains__
        try:
            sample = reader[index]
        except (OSError, ValueError, IndexError, struct.error, tarfile.TarError) as error:
            raise self._unreadable(error) from None
        return sample["__key__"], {name: content for name, content in sample.items() if isinstance(content, bytes)}

    def _reader(self) -> ShardInfosITarReader:
        local = self._local
        if getattr(local, "pid", None) != os.getpid():
            # An inherited reader shares its file offsets with the parent, and even closing it could move them.
            local.inherited = getattr(local, "reader", None)
            local.reader = ShardInfosITarReader(self._root, self._shards, itar_cache_size=_OPEN_SHARDS)
            local.pid, local.reads = os.getpid(), 0
        local.reads += 1
        if local.reads % _READS_PER_OPENING == 0:
            local.reader.close()
        return local.reader

    def _unreadable(self, error: Exception | str) -> UserError:
        return UserError(f"A shard of {self._root} is missing or damaged ({error}). Copy or shard the dataset again.")
