"""The one record type: what every annotation dialect becomes, and what a shard stores as JSON.

All coordinates are pixels of the upright image, that is after EXIF rotation, from its top left corner.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

Role = Literal["system", "user", "assistant"]
Kind = Literal["chat", "vqa", "document", "regions"]
RegionTask = Literal["caption", "recognition"]
#: What the phrases of a record's regions are.
#: descriptions: free text about each region. instances: the category's name, and all of its instances are listed.
#: expressions: each singles out its region. grounding: words of one sentence, and regions may share them.
Phrasing = Literal["descriptions", "instances", "expressions", "grounding"]
Corners = tuple[float, float, float, float]  #: left, top, right, bottom


@dataclass(frozen=True)
class Slot:
    """The place in a text of the record's next image or next video."""

    modality: Literal["image", "video"]


@dataclass(frozen=True)
class Reference:
    """The name of what the boxes or points after it show."""

    text: str


@dataclass(frozen=True)
class Box:
    image: int  #: an index into the record's images
    xyxy: Corners  #: inside the image, and not empty


@dataclass(frozen=True)
class Point:
    image: int
    xy: tuple[float, float]


Part = str | Slot | Reference | Box | Point


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[Part, ...]
    reasoning: str | None = None  #: what an assistant thinks before it answers, without <think> tags


@dataclass(frozen=True)
class ImageEntry:
    member: str  #: the shard member with the original bytes, such as "image0.jpg"
    width: int  #: upright
    height: int


@dataclass(frozen=True)
class VideoEntry:
    members: tuple[str, ...]  #: one container file, or one image per frame
    container: bool
    width: int  #: upright
    height: int
    frames: int  #: in the whole video
    fps: float | None  #: None for a list of frames whose rate the annotation does not give
    clip: tuple[float, float] | None = None  #: the start and end, in seconds, of the part to show; needs `fps`

    @property
    def shown(self) -> range:
        """The frames to choose from."""
        if self.clip is None or self.fps is None:
            return range(self.frames)
        start, end = (math.floor(min(seconds * self.fps + 1e-6, self.frames)) for seconds in self.clip)
        return range(start, min(max(end, start + 1), self.frames))


@dataclass(frozen=True)
class Mask:
    """One of COCO's two forms, at the size of the upright image."""

    rle: str | None = None  #: the compressed `counts`
    polygons: tuple[tuple[float, ...], ...] = ()  #: each is x, y, x, y...


@dataclass(frozen=True)
class Region:
    id: str
    box: Corners  #: inside the image, and not empty
    phrases: tuple[str, ...]  #: at least one
    mask: Mask | None = None
    category: str | None = None  #: the object's name; for a part, that of the whole object
    part: str | None = None  #: such as "handle", of the category "mug"
    crowd: bool = False  #: whether it covers many instances at once


@dataclass(frozen=True)
class Settings:
    """What a meta file sets for one of its datasets. None leaves it to the run."""

    max_tiles: int | None = None
    augment: bool | None = None  #: with a JPEG round trip


@dataclass(frozen=True)
class Record:
    """One sample, independent of any model. Slots and media entries pair up in order.

    chat: the turns are the conversation.
    vqa: the turns end with the question, and one of `answers` is drawn by weight for each pass.
    document: one assistant turn, trained whole and without a chat template. Any `answers` are captions, of which one
    is drawn to end it.
    regions: one image with at least one region, and no turns.
    """

    id: str  #: the user's own, for messages; not the shard key, and not always unique. With regions, the image's
    source: str  #: the annotation file's name
    row: int  #: counted from 1
    kind: Kind
    turns: tuple[Turn, ...]
    images: tuple[ImageEntry, ...] = ()
    videos: tuple[VideoEntry, ...] = ()
    answers: tuple[str, ...] = ()
    answer_weights: tuple[float, ...] = ()  #: one per answer, or empty for equal weights
    settings: Settings = Settings()
    regions: tuple[Region, ...] = ()
    task: RegionTask | None = None  #: this and `phrasing` are set for the kind "regions"
    phrasing: Phrasing | None = None
    absent: tuple[str, ...] = ()  #: names of things that are known not to be in the image

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_without_unset)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        return cls(
            id=stored["id"],
            source=stored["source"],
            row=stored["row"],
            kind=stored["kind"],
            turns=tuple(Turn(t["role"], tuple(map(_part, t["parts"])), t.get("reasoning")) for t in stored["turns"]),
            images=tuple(ImageEntry(**image) for image in stored["images"]),
            videos=tuple(VideoEntry(**_with_tuples(video)) for video in stored["videos"]),
            answers=tuple(stored["answers"]),
            answer_weights=tuple(stored["answer_weights"]),
            settings=Settings(**stored.get("settings", {})),
            regions=tuple(map(_region, stored.get("regions", ()))),
            task=stored.get("task"),
            phrasing=stored.get("phrasing"),
            absent=tuple(stored.get("absent", ())),
        )


# These are written even when they are unset, and the others are not. Fingerprints hash the JSON, so that must stay.
_ALWAYS_STORED = {"turns", "parts", "images", "videos", "answers", "answer_weights", "fps"}
_PART_BY_FIELD = {"modality": Slot, "text": Reference, "xyxy": Box, "xy": Point}


def _without_unset(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name in _ALWAYS_STORED or value not in (None, (), {})}


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}


def _part(stored: str | dict[str, Any]) -> Part:
    if isinstance(stored, str):
        return stored
    (kind,) = (kind for name, kind in _PART_BY_FIELD.items() if name in stored)
    return kind(**_with_tuples(stored))


def _region(stored: dict[str, Any]) -> Region:
    mask = stored.get("mask")
    mask = Mask(mask.get("rle"), tuple(map(tuple, mask.get("polygons", ())))) if mask else None
    return Region(**{**_with_tuples(stored), "mask": mask})
