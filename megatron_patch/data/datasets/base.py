"""What the loader needs from a dataset, and the order of its samples."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from hashlib import blake2b

from megatron_patch.data.record import Record

_ROUNDS = 6


class Dataset(ABC):
    """One split, read by index. Workers inherit it by fork, so open files must not be shared between processes."""

    name: str
    media_checked = False  #: whether every image and video was decoded when the dataset was written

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
