"""The files of WebDataset samples, read through Energon's index."""

import os
import threading
import weakref
from collections.abc import Callable

from megatron_patch.data.datasets.integrity import ShardWatch
from megatron_patch.data.datasets.stored import Stored
from megatron_patch.data.energon.internals import READ_ERRORS, ShardInfo, TarIndexReader, TarReader
from megatron_patch.errors import UserError

_OPEN_SHARDS = 16
_OPEN_DATASETS = 8  # for each thread, so that a blend of hundreds stays within the limit on open files
_READS_PER_OPENING = 10_000  # tarfile remembers every header that it reads until the file is closed
_NAMED_SAMPLES = 64

_recent = threading.local()


def spaced_indices(count: int, size: int) -> list[int]:
    return sorted({number * size // count for number in range(count if size else 0)})


class TarFiles:
    def __init__(self, stored: Stored) -> None:
        self.samples = sum(shard.count for shard in stored.shards)
        self._root = stored.root
        self._shards = [shard for shard in stored.shards if shard.count]
        self._watch = ShardWatch({shard.name: shard.path for shard in self._shards})
        self._local = threading.local()

    def read(self, index: int, wanted: Callable[[str, int], bool]) -> tuple[str, str, dict[str, bytes]]:
        """The shard's name, the key, and the files whose name and size are wanted."""
        reader = self._reader()
        reader.choose(wanted)
        try:
            sample = reader[index]
        except READ_ERRORS as error:
            self._watch.check_all()
            raise unreadable(self._root, error) from None
        self._watch.check(sample["__shard__"])
        files = {name: content for name, content in sample.items() if isinstance(content, bytes)}
        return sample["__shard__"], sample["__key__"], files

    def sampled_names(self) -> set[str]:
        """What follows the key in the file names of evenly spaced samples. No content is read."""
        names: set[str] = set()

        def note(name: str, size: int) -> bool:
            names.add(name)
            return False

        self.check_shards()
        for index in spaced_indices(_NAMED_SAMPLES, self.samples):
            self.read(index, note)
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

    def _reader(self) -> TarReader:
        local = self._local
        if getattr(local, "pid", None) != os.getpid():
            # An inherited reader shares its file offsets with the parent, and even closing it could move them.
            local.inherited = getattr(local, "reader", None)
            infos = [ShardInfo(name=shard.name, path=shard.indexed_as, count=shard.count) for shard in self._shards]
            local.reader = TarReader(self._root, infos, itar_cache_size=_OPEN_SHARDS)
            local.reader.find_tars_at({shard.name: shard.path for shard in self._shards})
            local.pid, local.reads = os.getpid(), 0
        local.reads += 1
        if local.reads % _READS_PER_OPENING == 0:
            local.reader.close()
        _note_use(local.reader)
        return local.reader


def unreadable(root: object, error: Exception | str) -> UserError:
    return UserError(f"A shard of {root} is missing or damaged ({error}). Copy or shard the dataset again.")


def _note_use(reader: TarReader) -> None:
    """Closes the files of the reader that was used longest ago."""
    if getattr(_recent, "pid", None) != os.getpid():
        _recent.pid, _recent.readers = os.getpid(), weakref.WeakKeyDictionary()
    readers = _recent.readers
    readers[reader] = readers.pop(reader, None)
    if len(readers) > _OPEN_DATASETS:
        oldest = next(iter(readers))
        del readers[oldest]
        oldest.close_with_indexes()
