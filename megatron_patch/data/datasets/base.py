"""A dataset as the loader sees it, the order of its samples, and datasets that are made of others.

Which sample stands at a position is computed, so a shuffle needs no memory and a resume has nothing to replay.
"""

import bisect
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from hashlib import blake2b

from megatron_patch.data.datasets.fetched import Fetched
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip, describe

_ROUNDS = 6
#: Positions that are shuffled among themselves, so that no reader of every n-th one meets a single dataset.
_BLOCK = 64
_SAMPLES_FOR_KINDS = 16


class Dataset(ABC):
    """One split, read by index. Workers inherit it by fork, so open files must not be shared between processes."""

    name: str
    media_checked = False  #: whether every image and video was decoded when the dataset was written
    is_remote = False  #: whether any of it lies in an object store

    @abstractmethod
    def __len__(self) -> int:
        """The samples in one pass."""

    @abstractmethod
    def record(self, index: int) -> tuple[str, Record]:
        """The sample's key and record, without decoding pixels. Raises Skip or MediaError for a bad sample."""

    @abstractmethod
    def members(self, index: int) -> Mapping[str, bytes]:
        """The media files that the record names. Raises MediaError if they are damaged."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the content, wherever it lies."""

    def fetched(self, index: int, whole: bool) -> Fetched | None:
        """What `record` has just fetched from an object store, or the `whole` sample, for whoever reads `members`."""
        return None

    @property
    def span(self) -> int:
        """How many indices it has. A pass may hold more or fewer samples."""
        return len(self)

    def part_of(self, index: int) -> str | None:
        """The name under which a sample is counted, if the dataset has parts."""
        return None

    def index_at(self, position: int, seed: int | None) -> int:
        """The sample at a position of the endless order. With a seed, each pass has a shuffle of its own."""
        pass_number, index = divmod(position, len(self))
        return index if seed is None else shuffled_index(index, len(self), f"{seed}/{pass_number}")

    def parts(self) -> dict[str, "Dataset"]:
        """The datasets that are evaluated separately, by name."""
        return {self.name: self}

    def shares(self) -> dict[str, float]:
        """Each part's share of the order."""
        return {self.name: 1.0}

    def kinds(self) -> Mapping[str, str]:
        """Those of its records, each with the place of one. Unless it knows, it judges by a few."""
        return self._kinds_among(_SAMPLES_FOR_KINDS)

    def _kinds_among(self, count: int) -> dict[str, str]:
        kinds: dict[str, str] = {}
        for index in spaced_indices(count, len(self)):
            with suppress(Skip, MediaError):
                _, record = self.record(index)
                kinds.setdefault(record.kind, describe(record))
        return kinds


def spaced_indices(count: int, size: int) -> list[int]:
    return sorted({number * size // count for number in range(count if size else 0)})


def draw_seed(seed: int, position: int) -> str:
    """Of the random choices for the sample at a position: its answer, and its augmentation."""
    return f"{seed}/{position}"


def shuffled_index(index: int, size: int, key: str) -> int:
    """Element `index` of the permutation of range(size) that `key` selects.

    A Feistel network permutes the next power of four; a result beyond `size` goes through it again.
    """
    half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_ in range(_ROUNDS):
            noise = blake2b(f"{key}/{round_}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half_bits | right
        if index < size:
            return index


class Subset(Dataset):
    """Some of a dataset's samples, `repeats` times over."""

    def __init__(self, dataset: Dataset, indices: range, repeats: int = 1) -> None:
        self.name, self.media_checked, self.is_remote = dataset.name, dataset.media_checked, dataset.is_remote
        self._dataset, self._indices, self._repeats = dataset, indices, repeats

    def __len__(self) -> int:
        return len(self._indices) * self._repeats

    def record(self, index: int) -> tuple[str, Record]:
        return self._dataset.record(self._indices[index % len(self._indices)])

    def members(self, index: int) -> Mapping[str, bytes]:
        return self._dataset.members(self._indices[index % len(self._indices)])

    def fetched(self, index: int, whole: bool) -> Fetched | None:
        return self._dataset.fetched(self._indices[index % len(self._indices)], whole)

    def fingerprint(self) -> str:
        repeats = [self._repeats] if self._repeats > 1 else []
        return _digest(self._dataset.fingerprint(), self._indices, *repeats)

    def kinds(self) -> Mapping[str, str]:
        return self._dataset.kinds()


class Head(Dataset):
    """The start of a dataset's unshuffled order, which goes round if it is longer than a pass."""

    def __init__(self, dataset: Dataset, length: int) -> None:
        self.name, self.media_checked, self.is_remote = dataset.name, dataset.media_checked, dataset.is_remote
        self._dataset, self._length = dataset, length

    def __len__(self) -> int:
        return self._length

    def record(self, index: int) -> tuple[str, Record]:
        return self._dataset.record(self._dataset.index_at(index, None))

    def members(self, index: int) -> Mapping[str, bytes]:
        return self._dataset.members(self._dataset.index_at(index, None))

    def fetched(self, index: int, whole: bool) -> Fetched | None:
        return self._dataset.fetched(self._dataset.index_at(index, None), whole)

    def fingerprint(self) -> str:
        return _digest(self._dataset.fingerprint(), self._length)

    def kinds(self) -> Mapping[str, str]:
        return self._dataset.kinds()


class Blend(Dataset):
    """An index counts through the parts one after another, whatever the length of a pass."""

    def __init__(self, name: str, parts: Mapping[str, Dataset], amounts: Sequence[Fraction | int]) -> None:
        self.name = name
        self.media_checked = all(part.media_checked for part in parts.values())
        self.is_remote = any(part.is_remote for part in parts.values())
        self._by_name, self._names = dict(parts), list(parts)
        self._parts = list(parts.values())
        self._starts = [0, *itertools.accumulate(part.span for part in self._parts)]
        self._amounts_before = [0, *itertools.accumulate(amounts)]

    @abstractmethod
    def _draw(self, position: int, seed: int | None) -> tuple[int, int]:
        """The number of the part, and the position in that part's own order."""

    @property
    def span(self) -> int:
        return self._starts[-1]

    def part_of(self, index: int) -> str | None:
        return self._names[bisect.bisect_right(self._starts, index) - 1]

    def index_at(self, position: int, seed: int | None) -> int:
        part, inner = self._draw(position, seed)
        own_seed = None if seed is None else seed * len(self._parts) + part
        return self._starts[part] + self._parts[part].index_at(inner, own_seed)

    def record(self, index: int) -> tuple[str, Record]:
        part, inner = self._locate(index)
        return part.record(inner)

    def members(self, index: int) -> Mapping[str, bytes]:
        part, inner = self._locate(index)
        return part.members(inner)

    def fetched(self, index: int, whole: bool) -> Fetched | None:
        part, inner = self._locate(index)
        return part.fetched(inner, whole)

    def fingerprint(self) -> str:
        shares = [Fraction(amount, self._amounts_before[-1]) for amount in self._amounts_before]
        kind = type(self).__name__  # stored runs hold the fingerprint, so the subclasses must keep their names
        return _digest(kind, len(self), list(map(str, shares)), [part.fingerprint() for part in self._parts])

    def parts(self) -> dict[str, Dataset]:
        return self._by_name

    def kinds(self) -> Mapping[str, str]:
        return {kind: where for part in self._parts[::-1] for kind, where in part.kinds().items()}

    def shares(self) -> dict[str, float]:
        amounts = (after - before for before, after in itertools.pairwise(self._amounts_before))
        total = self._amounts_before[-1]
        return {name: float(amount / total) for name, amount in zip(self._by_name, amounts, strict=True)}

    def _locate(self, index: int) -> tuple[Dataset, int]:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]


class WeightedBlend(Blend):
    """`amounts` are weights. A pass is as long as the parts together, and each part loops at its own pace."""

    def __len__(self) -> int:
        return sum(map(len, self._parts))

    def _draw(self, position: int, seed: int | None) -> tuple[int, int]:
        if seed is not None:
            block, within = divmod(position, _BLOCK)
            position = block * _BLOCK + shuffled_index(within, _BLOCK, f"{seed}/blend/{block}")
        # Halve the list of parts until one is left. Of the first n positions, round(n * share) go to the first half.
        before, low, high = self._amounts_before, 0, len(self._parts)
        while high - low > 1:
            middle = (low + high) // 2
            share = Fraction(before[middle] - before[low], before[high] - before[low])
            taken, taken_after = (math.floor(n * share + Fraction(1, 2)) for n in (position, position + 1))
            if taken_after > taken:
                position, high = taken, middle
            else:
                position, low = position - taken, middle
        return low, position


class RepeatedBlend(Blend):
    """`amounts` are each part's samples in a pass. A part that a pass leaves unfinished goes on in the next."""

    def __len__(self) -> int:
        return int(self._amounts_before[-1])

    def _draw(self, position: int, seed: int | None) -> tuple[int, int]:
        place = Dataset.index_at(self, position, seed)
        part = bisect.bisect_right(self._amounts_before, place) - 1
        first, end = self._amounts_before[part : part + 2]
        return part, int(position // len(self) * (end - first) + place - first)


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
