"""The one record type: what every annotation dialect becomes, and what a shard stores as JSON."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

Role = Literal["system", "user", "assistant"]
Kind = Literal["chat", "vqa", "document"]


@dataclass(frozen=True)
class Slot:
    """The place in a text of the record's next image or next video."""

    modality: Literal["image", "video"]


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[str | Slot, ...]


@dataclass(frozen=True)
class ImageEntry:
    member: str  #: the shard member with the original bytes, such as "image0.jpg"
    width: int  #: upright, that is after EXIF rotation
    height: int


@dataclass(frozen=True)
class VideoEntry:
    members: tuple[str, ...]  #: one container file, or one image per frame
    container: bool
    width: int  #: upright
    height: int
    frames: int
    fps: float | None  #: None for a list of frames whose rate the annotation does not give


@dataclass(frozen=True)
class Record:
    """One sample, independent of any model. Slots and media entries pair up in order.

    chat: the turns are the conversation.
    vqa: the turns end with the question, and one of `answers` is drawn by weight for each pass.
    document: one assistant turn, trained whole and without a chat template. Any `answers` are captions, of which one
    is drawn to end it.
    """

    id: str  #: the user's own, for messages; not the shard key, and not always unique
    source: str  #: the annotation file's name
    row: int  #: counted from 1
    kind: Kind
    turns: tuple[Turn, ...]
    images: tuple[ImageEntry, ...] = ()
    videos: tuple[VideoEntry, ...] = ()
    answers: tuple[str, ...] = ()
    answer_weights: tuple[float, ...] = ()  #: one per answer, or empty for equal weights

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Record":
        return cls(
            id=stored["id"],
            source=stored["source"],
            row=stored["row"],
            kind=stored["kind"],
            turns=tuple(
                Turn(turn["role"], tuple(p if isinstance(p, str) else Slot(**p) for p in turn["parts"]))
                for turn in stored["turns"]
            ),
            images=tuple(ImageEntry(**image) for image in stored["images"]),
            videos=tuple(VideoEntry(**{**v, "members": tuple(v["members"])}) for v in stored["videos"]),
            answers=tuple(stored["answers"]),
            answer_weights=tuple(stored["answer_weights"]),
        )
