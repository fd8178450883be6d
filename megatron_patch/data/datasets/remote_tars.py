"""Energon's tar reader for an object store: a sample's bytes are fetched once, and its index a page at a time."""

import functools
import struct
import tarfile
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
    TarIndexReader,
    TarReader,
)
from megatron_patch.data.sources.row import MAX_ROW_SIZE

_PAGES_KEPT = 2**15  # 64 MiB, which holds the offsets of 8 million samples


def read_in_pages(path: EPath, start: int, size: int, version: Hashable) -> bytes:
    """A few bytes of a table in a store. The pages are kept for as long as `version` stays the same."""
    first, within = divmod(start, SMALL_READ)
    numbers = range(first, (start + size - 1) // SMALL_READ + 1)
    return b"".join(_page(path, number, version) for number in numbers)[within : within + size]


@functools.lru_cache(_PAGES_KEPT)
def _page(path: EPath, number: int, version: Hashable) -> bytes:
    return read_range(path, number * SMALL_READ, SMALL_READ)


class RemoteTarReader(TarReader):
    def __init__(self, root: EPath, shards: Sequence[ShardInfo], versions: Mapping[str, Hashable]) -> None:
        """`versions` has each shard's size and time, by its name."""
        super().__init__(root, list(shards))
        self._versions = versions

    def __getitem__(self, index: int) -> RawSample | None:
        return self.sample(index, whole=True)

    def sample(self, index: int, whole: bool, first_only: bool = False) -> RawSample | None:
        """`whole` says that all its files will be wanted. `first_only` looks no further than the first."""
        tar, key, head = self._locate(index)
        self._file = _SampleFile(partial(read_range, self.tar_filepaths[tar]), head)
        try:
            if whole and head.size <= MAX_ROW_SIZE:  # a larger one may hold a file that is refused unread
                self._file.hold(head.size)
            pointer = ITarSamplePointer(
                tar_file_id=tar, byte_offset=head.start, byte_size=1 if first_only else head.size
            )
            return self._get_item_by_sample_pointer(pointer, index)
        finally:
            recent.put(key, self._file.head)
            self._file.close()

    def fetched(self, index: int) -> Fetched:
        _, key, head = self._locate(index)
        return Fetched(key, head)

    @contextmanager
    def _open_itarfile(self, tar_file_id: int) -> Iterator[ITarFile]:
        with ITarFile.open(fileobj=self._file, mode="r:") as self._tar:
            yield self._tar

    def _locate(self, index: int) -> tuple[int, Hashable, Head]:
        """The tar's number, what the sample is known by in any process, and what this one has of it."""
        number = bisect_right(self.shard_count_cumsum, index) - 1
        shard, tar = self.shard_infos[number], self.shard_tar_file_idxs[number]
        within, version = index - self.shard_count_cumsum[number], self._versions[shard.name]
        key = (str(self.tar_filepaths[tar]), version, within)
        return tar, key, recent.get(key) or self._empty_head(shard, within)

    def _empty_head(self, shard: ShardInfo, within: int) -> Head:
        if in_store(shard.path):
            index, version = shard.path.with_suffix(ITAR_SUFFIX), self._versions[shard.name]
            start, end = struct.unpack("2Q", read_in_pages(index, 8 * within, 16, version))
        else:  # the index of raw tars lies in the local cache
            with TarIndexReader(shard.path) as offsets:
                start, end = offsets[within], offsets[within + 1]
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
