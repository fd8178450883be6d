"""The one record type: what every annotation dialect becomes, and what a shard stores as JSON.

All coordinates are pixels of the upright image, that is after EXIF rotation, from its top left corner.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from megatron_patch.data.media.timing import OnScreen, Times, tick_of
from megatron_patch.errors import UserError
from megatron_patch.registry import PAYLOADS

if TYPE_CHECKING:
    from megatron_patch.data.sources.draft import Draft
    from megatron_patch.data.sources.fields import Fields
    from megatron_patch.data.sources.finishing import Canvas
    from megatron_patch.data.sources.row import Source

Role = Literal["system", "user", "assistant", "tool"]  #: a tool's turn is the result of one call
TEXT_KINDS = ("chat", "vqa", "document")  #: a record of any other kind holds a payload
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


@dataclass(frozen=True)
class Weight:
    """Where an assistant's turn changes its weight, for the parts after it, its calls and its end token."""

    factor: float  #: in place of the turn's `weight`. Zero removes the labels


Part = str | Slot | Reference | Box | Point | Weight


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  #: the JSON text of an object, as `json.dumps` writes it without `ensure_ascii`


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[Part, ...]
    reasoning: str | None = None  #: what an assistant thinks before it answers, without <think> tags
    context: bool = False  #: an assistant's turn that is shown but not trained
    calls: tuple[Call, ...] = ()  #: of an assistant, after its parts. The results follow in the same order
    weight: float = 1.0  #: of an answer's labels, up to any `Weight` among its parts. Zero only before one of those

    @property
    def is_trained(self) -> bool:
        return self.role == "assistant" and not self.context

    @property
    def is_weighted(self) -> bool:
        return self.weight != 1 or any(isinstance(part, Weight) for part in self.parts)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Turn":
        parts, calls = tuple(map(_part, stored["parts"])), tuple(Call(**call) for call in stored.get("calls", ()))
        reasoning, context = stored.get("reasoning"), stored.get("context", False)
        return cls(stored["role"], parts, reasoning, context, calls, stored.get("weight", 1.0))


@dataclass(frozen=True)
class ImageEntry:
    member: str  #: the shard member with the original bytes, such as "image0.jpg"
    width: int  #: upright
    height: int
    bit_depth: int | None = None  #: of the levels in a 16-bit file, if they use fewer


@dataclass(frozen=True)
class VideoEntry:
    members: tuple[str, ...]  #: one container file, or one image per frame
    container: bool
    width: int  #: upright
    height: int
    frames: int  #: in the whole video
    fps: float | None  #: of `shown`. None for a list of frames whose rate the annotation does not give
    clip: tuple[float, float] | None = None  #: the start and end, in seconds, of the part to show; needs `fps`
    times: Times = ()  #: of a file whose rate is not steady. `fps` is then 1000, and a frame lasts for many ticks
    bit_depth: int | None = None  #: of a list's frames, as for an image

    @property
    def ticks(self) -> int:
        """The whole video's length, in steps of 1 / `fps`."""
        return self.times[-1][1] if self.times else self.frames

    @property
    def shown(self) -> Sequence[int]:
        """The frames to choose from, evenly spaced in time: one for each tick."""
        ticks = range(self.ticks)
        if self.clip is not None and self.fps is not None:
            start, end = (math.floor(min(seconds * self.fps + 1e-6, self.ticks)) for seconds in self.clip)
            ticks = ticks[start : max(end, start + 1)]
        return OnScreen(self.times, ticks) if self.times else ticks

    def time_of(self, frame: int, fps: float) -> float:
        """In seconds. `fps` is its own, or the one assumed for a list."""
        return (tick_of(self.times, frame) if self.times else frame) / fps


@dataclass(frozen=True)
class Settings:
    """What a meta file sets for one of its datasets. None leaves it to the run."""

    max_tiles: int | None = None
    augment: bool | None = None  #: with a JPEG round trip


class Payload(ABC):
    """A frozen dataclass with what a task needs beside turns and media. Its fields are stored beside the record's."""

    tasks: ClassVar[tuple[str, ...]] = ()  #: what `shard --task` may be
    format_version: ClassVar[int] = 2  #: of the shards that can hold it
    plural: ClassVar[str | None] = None  #: for messages, if its kind is not one
    trained_by: ClassVar[str | None] = None  #: a task that takes these records alone, while all others refuse them

    @classmethod
    @abstractmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """From the whole record's JSON, which lacks the fields that are None or empty."""

    @property
    def count(self) -> int:
        """For the report of `shard`."""
        return 1

    @property
    def own_turns(self) -> tuple[Turn, ...]:
        """Any that go on from the record's, which are then a prompt."""
        return ()

    def as_chat(self, record: "Record") -> "Record | None":
        """The conversation that `generate` asks in place of its record, if there is one."""
        return None

    def check_images(self, digests: Sequence[bytes]) -> None:  # noqa: B027
        """May raise RowError. Equal files have equal digests, whatever their names."""

    def placed(self, canvas_of: Callable[[int], "Canvas"], changes: Counter[str]) -> Self:
        """With its coordinates in the pixels of the upright images. `canvas_of` takes an image's index."""
        return self

    def with_task(self, task: str) -> Self:
        return self

    def labelled_boxes(self) -> list[tuple[Corners, str]]:
        """On the first image, for `inspect` to draw a sample that was dropped."""
        return []

    @classmethod
    def converted(cls, row: "Fields", drafts: Sequence["Draft"]) -> "Draft":
        """A row of another kind as one of this, for `shard --as`."""
        raise UserError("No other rows can be written as this kind of record. Leave out --as.")

    @classmethod
    def joined_sources(cls, inputs: Sequence[Path]) -> list["Source"]:
        """The datasets among `inputs` that span several files."""
        return []

    @classmethod
    def coco_source(cls, path: Path, outline: dict[str, Any], converting: bool) -> "Source | None":
        """For a file with `images` and `annotations`, if its rows are of this kind or are to be converted to it."""
        return None


@dataclass(frozen=True)
class Record:
    """One sample, independent of any model. Slots and media entries pair up in order.

    chat: the turns are the conversation.
    vqa: the turns end with the question, and one of `answers` is drawn by weight for each pass.
    document: one assistant turn, trained whole and without a chat template. Any `answers` are captions, of which one
    is drawn to end it.
    Any other kind is one that `register_payload` has added.
    """

    id: str  #: the user's own, for messages; not the shard key, and not always unique
    source: str  #: the annotation file's name
    row: int  #: counted from 1
    kind: str
    turns: tuple[Turn, ...]
    images: tuple[ImageEntry, ...] = ()
    videos: tuple[VideoEntry, ...] = ()
    answers: tuple[str, ...] = ()
    answer_weights: tuple[float, ...] = ()  #: one per answer, or empty for equal weights
    settings: Settings = Settings()
    payload: Payload | None = None
    #: That the assistant may call. Each is JSON text, like a call's arguments: {"type": "function", "function": {...}}.
    tools: tuple[str, ...] = ()

    @property
    def format_version(self) -> int:
        """Of the shards that can hold it. A release that would read it as something else must refuse them."""
        if self.uses_tools or any(turn.is_weighted for turn in self.turns):
            return 4
        has_new_media = self.bit_depths or any(video.times for video in self.videos)
        version = 3 if has_new_media or any(turn.context for turn in self.turns) else 2
        return max(version, self.payload.format_version) if self.payload else version

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(turn.calls or turn.role == "tool" for turn in self.turns)

    @property
    def bit_depths(self) -> dict[str, int]:
        """By member, for those that have one."""
        of_frames = {name: video.bit_depth for video in self.videos if video.bit_depth for name in video.members}
        return of_frames | {image.member: image.bit_depth for image in self.images if image.bit_depth}

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self, dict_factory=_without_unset)
        payload = stored.pop("payload", {})
        return stored | payload

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        return cls(
            id=stored["id"],
            source=stored["source"],
            row=stored["row"],
            kind=stored["kind"],
            turns=tuple(map(Turn.from_json, stored["turns"])),
            images=tuple(ImageEntry(**image) for image in stored["images"]),
            videos=tuple(VideoEntry(**_with_tuples(video)) for video in stored["videos"]),
            answers=tuple(stored["answers"]),
            answer_weights=tuple(stored["answer_weights"]),
            settings=Settings(**stored.get("settings", {})),
            payload=PAYLOADS[stored["kind"]].from_json(stored) if stored["kind"] in PAYLOADS else None,
            tools=tuple(stored.get("tools", ())),
        )


# These are written even when they are unset, and the others are not. Fingerprints hash the JSON, so that must stay.
_ALWAYS_STORED = {"turns", "parts", "images", "videos", "answers", "answer_weights", "fps"}
_PART_BY_FIELD = {"modality": Slot, "text": Reference, "xyxy": Box, "xy": Point, "factor": Weight}
_USUAL_IN_A_TURN = (("context", False), ("weight", 1))


def _without_unset(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    usual = _USUAL_IN_A_TURN if "parts" in dict(fields) else ()
    unset = {name for name, value in fields if value in (None, (), {}) or (name, value) in usual}
    return {name: value for name, value in fields if name in _ALWAYS_STORED or name not in unset}


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: _as_tuple(value) for name, value in stored.items()}


def _as_tuple(value: Any) -> Any:
    return tuple(map(_as_tuple, value)) if isinstance(value, list) else value


def _part(stored: str | dict[str, Any]) -> Part:
    if isinstance(stored, str):
        return stored
    (kind,) = (kind for name, kind in _PART_BY_FIELD.items() if name in stored)
    return kind(**_with_tuples(stored))
