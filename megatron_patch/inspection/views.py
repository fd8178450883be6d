"""What the page shows of one row, and the part of `inspect` that each task supplies."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from PIL import Image

from megatron_patch.config.schema import Config
from megatron_patch.data.record import Record
from megatron_patch.data.rows import RowEncoder
from megatron_patch.models.locate import Location

SHAPES_SHOWN = 48


@dataclass(frozen=True)
class TextRun:
    """Neighbouring tokens of one kind."""

    text: str
    tokens: int
    trained: bool
    kind: str  #: "text", "control" or "media"


@dataclass(frozen=True)
class Shape:
    coordinates: Sequence[float]  #: a box's corners or a point, as shares of the picture's width and height
    label: str


@dataclass(frozen=True)
class Figure:
    frames: list[str]  #: JPEG files in base64, at the size that the model gets
    caption: str
    shapes: Sequence[Shape] = ()  #: on the first frame
    tiles: tuple[int, int] = (1, 1)  #: the columns and rows that the first frame is cut into


@dataclass(frozen=True)
class RowView:
    caption: str
    runs: list[TextRun]
    figures: list[Figure]
    sides: Sequence["RowView"] = ()  #: ways in which it goes on, shown beside each other


class Viewer(Protocol):
    """A piece is what the encoder's `tokenize` gives."""

    has_media_tokens: ClassVar[bool]
    split_samples: ClassVar[str]  #: what the summary says of samples with several pieces
    counted: ClassVar[Mapping[str, str]]  #: in words, what the encoder counts under each name

    @classmethod
    def open(cls, location: Location, config: Config, training: bool) -> Self:
        """Without `training`, samples are shown as validation sees them."""

    @property
    def encoder(self) -> RowEncoder: ...

    @staticmethod
    def tokens(piece: Any) -> tuple[int, int]:
        """Those that stand for media, and those that are trained."""

    def row(self, piece: Any, record: Record, members: Mapping[str, bytes]) -> RowView:
        """Raises MediaError."""


def as_jpeg(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=88, subsampling=0)
    return base64.b64encode(file.getvalue()).decode()


def shares(coordinates: Sequence[float], width: int, height: int) -> list[float]:
    return [value / (width, height)[place % 2] for place, value in enumerate(coordinates)]


def resizing(source: tuple[int, int], size: tuple[int, int]) -> str:
    """Both are height and width."""
    return f"{source[1]}\u00d7{source[0]} → {size[1]}\u00d7{size[0]}"
