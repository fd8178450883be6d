"""What the loader needs from a dataset."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from megatron_patch.data.order import shuffled_index
from megatron_patch.data.record import Record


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
