"""Energon's tar reader, with files opened our way. From a store it fetches a sample once, and an index in pages."""

import functools
import io
import os
import struct
import tarfile
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from megatron_patch.data.datasets.fetched import Fetched, Head, recent
from megatron_patch.data.datasets.store import SMALL_READ, RemoteFile, in_store, read_range
from megatron_patch.data.energon.internals import (
    ITAR_SUFFIX,
    EPath,
    ITarFile,
    ITarSamplePointer,
    RawSample,
    ShardInfo,
    ShardInfosITarReader,
)
from megatron_patch.data.sources.row import MAX_ROW_SIZE

_PAGES_KEPT = 2**15  # 64 MiB, which holds the offsets of 8 million samples

type Versions = Mapping[str, Hashable]  #: each shard's size and time, by its name


def read_in_pages(path: EPath, start: int, size: int, version: Hashable) -> bytes:
    """A few bytes of a table in a store. The pages are kept for as long as `version` stays the same."""
    first, within = divmod(start, SMALL_READ)
    numbers = range(first, (start + size - 1) // SMALL_READ + 1)
    return b"".join(_page(path, number, version) for number in numbers)[within : within + size]


@functools.lru_cache(_PAGES_KEPT)
def _page(path: EPath, number: int, version: Hashable) -> bytes:
    return read_range(path, number * SMALL_READ, SMALL_READ)


class TarReader(ShardInfosITarReader):
    """For one thread. No file stays open, so a fork may inherit it and a blend may have hundreds."""

    def __init__(self, root: EPath, shards: Sequence[ShardInfo], tars: Mapping[str, EPath], versions: Versions) -> None:
        """A shard's `path` says where its index is. `tars` are by the shards' names."""
        super().__init__(root, list(shards))
        self.tar_filepaths = [tars[name] for name in self.tar_filenames]
        self._versions = versions
        self._local_path = functools.cache(EPath.local_path)  # each call on an EPath's own files costs 0.1 ms
        self._indexes = [shard.path.with_suffix(ITAR_SUFFIX) for shard in shards]

    def choose(self, wanted: Callable[[str, int], bool]) -> None:
        """Lets the filter see a file's size, which Energon's does not."""
        self.part_filter = lambda name: wanted(name, self._tar.members[-1].size)

    def __getitem__(self, index: int) -> RawSample | None:
        return self.sample(index, whole=True)

    def sample(self, index: int, whole: bool, first_only: bool = False) -> RawSample | None:
        """`whole` says that all its files will be wanted. `first_only` looks no further than the first."""
        tar, key, head = self._locate(index)
        pointer = ITarSamplePointer(tar_file_id=tar, byte_offset=head.start, byte_size=1 if first_only else head.size)
        with self._opened(self.tar_filepaths[tar], key, head, whole) as file:
            self._tar = ITarFile(fileobj=file)
            return self._get_item_by_sample_pointer(pointer, index)

    def fetched(self, index: int) -> Fetched:
        _, key, head = self._locate(index)
        return Fetched(key, head)

    def _open_itarfile(self, tar_file_id: int) -> AbstractContextManager[ITarFile]:
        return self._tar

    @contextmanager
    def _opened(self, tar: EPath, key: Hashable, head: Head, whole: bool) -> Iterator[io.IOBase]:
        if not in_store(tar):
            with self._local_path(tar).open("rb") as local:
                yield local
            return
        with _SampleFile(partial(read_range, tar), head) as file:
            if whole and head.size <= MAX_ROW_SIZE:  # a larger one may hold a file that is refused unread
                file.hold(head.size)
            yield file
            recent.put(key, file.head)

    def _locate(self, index: int) -> tuple[int, Hashable, Head]:
        """The tar's number, what the sample is known by in any process, and what this one has of it."""
        shard = bisect_right(self.shard_count_cumsum, index) - 1
        tar, within = self.shard_tar_file_idxs[shard], index - self.shard_count_cumsum[shard]
        version = self._versions[self.tar_filenames[tar]]
        key = (str(self.tar_filepaths[tar]), version, within)
        return tar, key, recent.get(key) or self._empty_head(self._indexes[shard], within, version)

    def _empty_head(self, index: EPath, within: int, version: Hashable) -> Head:
        if in_store(index):
            offsets = read_in_pages(index, 8 * within, 16, version)
        else:
            with self._local_path(index).open("rb", buffering=0) as file:
                offsets = os.pread(file.fileno(), 16, 8 * within)
        start, end = struct.unpack("2Q", offsets)
        return Head(start, end - start)


class _SampleFile(RemoteFile):
    """A tar as far as one sample's end. What is read from the sample's start on without a gap joins its head."""

    def __init__(self, fetch: Callable[[int, int], bytes], head: Head) -> None:
        super().__init__(fetch, head.start + head.size)
        self.head = head

    def hold(self, size: int) -> None:
        start, whole, content = self.head
        self.head = Head(start, whole, content + self._fetch(start + len(content), min(size, whole) - len(content)))

    def close(self) -> None:
        self.head = self.head._replace(content=b"")
        super().close()

    def _read(self, start: int, end: int) -> bytes:
        first, last, held = start - self.head.start, end - self.head.start, len(self.head.content)
        if not 0 <= first < held + tarfile.BLOCKSIZE:
            return super()._read(start, end)
        if last > held:
            self.hold(max(last, held + SMALL_READ))
        return self.head.content[first:last]
