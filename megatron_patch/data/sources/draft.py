"""A record whose media are named but not yet found or decoded."""

from dataclasses import dataclass

from megatron_patch.data.record import Kind, Turn

Location = str | bytes  #: a path or URI as the row gives it, or embedded bytes


@dataclass(frozen=True)
class ImageRef:
    location: Location


@dataclass(frozen=True)
class VideoRef:
    location: Location | tuple[Location, ...]  #: a file, a folder of frames, or the frames
    fps: float | None = None  #: of frames; a file knows its own


@dataclass(frozen=True)
class Draft:
    kind: Kind
    turns: tuple[Turn, ...]
    images: tuple[ImageRef, ...] = ()
    videos: tuple[VideoRef, ...] = ()
    answers: tuple[str, ...] = ()
    answer_weights: tuple[float, ...] = ()
