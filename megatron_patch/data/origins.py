"""Where a sample came from. This module stays light, since a run's record is read without torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SampleOrigin:
    position: int  #: in the order; it counts on through the passes, and all pieces of a sample share it
    index: int  #: in the dataset
    id: str | None  #: like the next two, the record's; None if that could not be read
    source: str | None
    row: int | None
    dataset: str | None  #: its name in a mixture or a blend
    piece: int | None = None  #: from 0, if this stands for one of a sample's several pieces

    def named(self) -> dict[str, str | int | None]:
        """For users."""
        place = {"id": self.id, "source": self.source, "row": self.row}
        return place | ({"dataset": self.dataset} if self.dataset else {})
