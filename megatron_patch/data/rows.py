"""The loader's two kinds of job: measure samples without their pixels, and turn chosen rows into a batch."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from megatron_patch.data.datasets.base import Dataset, draw_seed
from megatron_patch.data.datasets.fetched import Fetched
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.origins import SampleOrigin
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip, Skipped, describe, modality_of, skipping_failures


class Piece(Protocol):
    """A tokenised sample, or one part of a long document, still without pixels.

    It may also have `counts`, a mapping from names to the number of things that were cut or left out of it.
    """

    @property
    def length(self) -> int: ...

    @property
    def shrunk(self) -> bool:
        """Whether its media were made smaller than their budgets so that it fits a row."""


class RowEncoder[BatchT](Protocol):
    """What the loader asks of a task. The two for packing are also hooks of an Energon task encoder."""

    def tokenize(self, key: str, record: Record, rng: random.Random) -> Sequence[Piece]:
        """At least one piece, none longer than a row. Raises Skip."""

    def add_pixels(self, piece: Any, members: Mapping[str, bytes]) -> Any:
        """Raises MediaError."""

    def select_samples_to_pack(self, samples: list[Any]) -> list[list[Any]]: ...

    def pack_selected_samples(self, samples: list[Any]) -> Any:
        """An empty list gives a row without labels. Like `collate`, it keeps the order."""

    def collate(self, samples: list[Any]) -> BatchT: ...


@dataclass(frozen=True)
class Drawn:
    """One sample's turn in the order."""

    origin: SampleOrigin
    sample: str  #: for messages
    modality: str
    fetched: Fetched | None = field(default=None, compare=False)

    @property
    def position(self) -> int:
        return self.origin.position

    @property
    def index(self) -> int:
        return self.origin.index


@dataclass(frozen=True)
class Measured:
    drawn: Drawn
    pieces: Sequence[Piece]  #: empty if skipped
    skip: Skipped | None = None

    def numbered(self) -> list[tuple[Drawn, Piece]]:
        """Each piece, with an origin that says which it is if there are several."""
        drawn = self.drawn
        if len(self.pieces) == 1:
            return [(drawn, self.pieces[0])]
        return [(replace(drawn, origin=replace(drawn.origin, piece=n)), each) for n, each in enumerate(self.pieces)]


@dataclass
class PlannedRow:
    pieces: list[tuple[Drawn, Piece]]
    samples: int = 0  #: how many of the dataset's samples are finished with this row, skipped ones included
    skips: list[Skipped] = field(default_factory=list)
    cost: float = 0.0  #: the estimated work of training on it

    @property
    def length(self) -> int:
        return sum(piece.length for _, piece in self.pieces)


def count_in_pieces(rows: Sequence[PlannedRow]) -> Counter[str]:
    return sum((Counter(getattr(piece, "counts", ())) for row in rows for _, piece in row.pieces), Counter[str]())


@dataclass(frozen=True)
class Built[BatchT]:
    batch: BatchT | None
    outcomes: list[tuple[int, Skipped | None]]  #: each piece's position, and why it was left out if it was
    origins: tuple[SampleOrigin, ...]  #: of each piece that is in the batch, in order


class RowJobs[BatchT]:
    """Each result depends on the arguments alone, never on the process that computes it or on what ran before."""

    def __init__(self, dataset: Dataset, encoder: RowEncoder[BatchT], *, seed: int, shuffle: bool) -> None:
        self.dataset = dataset
        self.encoder = encoder
        self.seed = seed
        self.shuffle = shuffle

    def measure(self, positions: Sequence[int]) -> list[Measured]:
        return [self._measure_one(position) for position in positions]

    def build(self, rows: Sequence[PlannedRow], keep_empty_rows: bool) -> Built[BatchT]:
        """A piece whose media do not decode is left out of its row, since other ranks have planned around it."""
        outcomes: list[tuple[int, Skipped | None]] = []
        packs, origins = [], []
        for row in rows:
            samples = []
            for drawn, piece in row.pieces:
                skip = None
                if drawn.fetched:
                    drawn.fetched.hand_over()
                try:
                    members = {} if drawn.modality == "text" else self.dataset.members(drawn.index)
                    with skipping_failures():
                        samples.append(self.encoder.add_pixels(piece, members))
                    origins.append(drawn.origin)
                except (Skip, MediaError) as error:
                    skip = Skipped.of(error, drawn.modality, drawn.sample)
                outcomes.append((drawn.position, skip))
            if samples or keep_empty_rows:
                packs.append(self.encoder.pack_selected_samples(samples))
        return Built(self.encoder.collate(packs) if packs else None, outcomes, tuple(origins))

    def _measure_one(self, position: int) -> Measured:
        index = self.dataset.index_at(position, self.seed if self.shuffle else None)
        origin = SampleOrigin(position, index, None, None, None, self.dataset.part_of(index))
        drawn = Drawn(origin, f"sample {index + 1} of {self.dataset.name}", "unknown")
        try:
            key, record = self.dataset.record(index)
            origin = replace(origin, id=record.id, source=record.source, row=record.row)
            drawn = Drawn(origin, describe(record), modality_of(record))
            with skipping_failures():
                pieces = self.encoder.tokenize(key, record, random.Random(draw_seed(self.seed, position)))
            if self.dataset.is_remote and drawn.modality != "text":  # each of several pieces reads all the media
                drawn = replace(drawn, fetched=self.dataset.fetched(index, whole=len(pieces) > 1))
            return Measured(drawn, pieces)
        except (Skip, MediaError) as error:
            return Measured(drawn, (), Skipped.of(error, drawn.modality, drawn.sample))
