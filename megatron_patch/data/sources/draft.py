"""A record whose media are named but not yet found or decoded, and whose coordinates are still as the row has them."""

from dataclasses import dataclass

from megatron_patch.data.record import Payload, Turn

Location = str | bytes  #: a path or URI as the row gives it, or embedded bytes


@dataclass(frozen=True)
class ImageRef:
    location: Location


@dataclass(frozen=True)
class VideoRef:
    location: Location | tuple[Location, ...]  #: a file, a folder of frames, or the frames
    fps: float | None = None  #: of frames; a file knows its own
    clip: tuple[float, float] | None = None


@dataclass(frozen=True)
class Draft:
    kind: str
    turns: tuple[Turn, ...]
    images: tuple[ImageRef, ...] = ()
    videos: tuple[VideoRef, ...] = ()
    answers: tuple[str, ...] = ()
    answer_weights: tuple[float, ...] = ()
    payload: Payload | None = None
    split: str | None = None
    normalised: bool = False  #: whether boxes and points run from 0 to 1
    stated_size: tuple[int, int] | None = None  #: the width and height that the row gives for its only image
