"""Gives each image and video its one place in the text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from megatron_patch.data.record import Box, Call, Part, Point, Reference, Role, Slot, Turn, Weight
from megatron_patch.data.sources.draft import Draft, ImageRef, RowMedia, VideoRef, looks_like_media
from megatron_patch.data.sources.row import RowError

IMAGE, VIDEO = Slot("image"), Slot("video")

#: A Slot stands for the next of the row's listed media; a reference brings its own.
Piece = Part | ImageRef | VideoRef

# These equal IMAGE and VIDEO. Their identity tells a marker, which may turn out to be text, from a content part.
_MARKERS = {"<image>": Slot("image"), "<video>": Slot("video")}
# XTuner's markers are also InternVL's control tokens, so they count only in a turn that has media parts.
_PART_MARKERS = {**_MARKERS, "<IMG_CONTEXT>": IMAGE, "<VIDEO_CONTEXT>": VIDEO}
_MARKER = re.compile(f"({'|'.join(_PART_MARKERS)})")
_INLINE_IMAGE = re.compile(r"<img>([^<>]+)</img>")  # the first Qwen-VL's form
_PATH_IN_CONTROL_TOKENS = re.compile(r"<\|vision_start\|>([^<>]+)<\|vision_end\|>")
# Those of MiniCPM-V, MMMU, Phi, Llama, MiniGPT-4, DeepSeek-VL and Gemma.
_OTHER_MARKER = re.compile(r"<\|?image[ _-]?\d+\|?>|<\|image\|>|<ImageHere>|<image_placeholder>|<start_of_image>")


class LiteralText(str):
    """Text in which nothing is a marker."""


@dataclass(frozen=True)
class RawTurn:
    role: Role
    pieces: Sequence[Piece]
    reasoning: str | None = None
    weight: float = 1.0
    calls: tuple[Call, ...] = ()
    ids: tuple[str | None, ...] = ()  #: of each of its calls. A result has the id and the name of its call
    joins: bool = False  #: whether it makes one answer with the assistant's messages next to it

    def placed(self, parts: tuple[Part, ...]) -> Turn:
        is_context = not self.weight and not any(isinstance(part, Weight) for part in parts)
        return Turn(self.role, parts, self.reasoning, is_context, self.calls, 1.0 if is_context else self.weight)


def _slot(piece: Piece) -> Slot | None:
    if isinstance(piece, ImageRef | VideoRef):
        return IMAGE if isinstance(piece, ImageRef) else VIDEO
    return piece if isinstance(piece, Slot) else None


def _mismatch(slot: Slot, markers: int, media: int, names: str = "") -> RowError:
    return RowError(
        "markers and media differ",
        f"the text has {markers} <{slot.modality}> marker(s) for {media} {slot.modality}(s){names}. "
        'Give one marker for each, or none. To keep one as text, write a text part with `"literal": true`.',
    )


def split_markers(pieces: Sequence[Piece], listed: RowMedia) -> list[Piece]:
    """Turns one turn's markers into slots. Media parts move to their markers, where the text has any."""
    parts = {slot: [piece for piece in pieces if _slot(piece) == slot] for slot in (IMAGE, VIDEO)}
    markers = {text: slot for text, slot in _PART_MARKERS.items() if text in _MARKERS or parts[slot]}
    texts = [_MARKER.split(piece) if isinstance(piece, str) else [] for piece in pieces]
    if len(parts[VIDEO]) == 1 and not parts[IMAGE] and not listed.images:
        markers["<image>"] = VIDEO
    marked = [markers[text] for split in texts for text in split[1::2] if text in markers]
    for slot, media in parts.items():
        if media and marked.count(slot) not in (0, len(media)):
            raise _mismatch(slot, marked.count(slot), len(media))
    waiting = {slot: iter(media) for slot, media in parts.items() if slot in marked}
    placed: list[Piece] = []
    for piece, split in zip(pieces, texts, strict=True):
        if isinstance(piece, str):
            placed += [next(waiting[markers[text]], markers[text]) if text in markers else text for text in split]
        elif _slot(piece) not in waiting:
            placed.append(piece)
    return placed


def place_media(kind: str, turns: Sequence[RawTurn], media: RowMedia) -> Draft:
    """Pairs the slots with the row's media. Media without any slot go before the first user turn."""
    if not media.images:
        turns = [replace(turn, pieces=_with_inline_images(turn)) if turn.role == "user" else turn for turn in turns]
    if kind == "chat":
        turns = _with_answer_markers_as_text(turns, _MARKERS["<image>"], media.images)
        turns = _with_answer_markers_as_text(turns, _MARKERS["<video>"], media.videos)
    pieces = [piece for turn in turns for piece in turn.pieces]
    if len(media.videos) == 1 and not media.images and pieces.count(IMAGE) == 1 and VIDEO not in pieces:
        turns = [replace(turn, pieces=[VIDEO if each == IMAGE else each for each in turn.pieces]) for turn in turns]
        pieces = [piece for turn in turns for piece in turn.pieces]
    images, unplaced_images = _in_order(IMAGE, pieces, media.images)
    videos, unplaced_videos = _in_order(VIDEO, pieces, media.videos)
    _refuse_unread_markers(pieces, has_images=bool(images), unplaced=unplaced_images > 0)
    first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
    unplaced = [IMAGE] * unplaced_images + [VIDEO] * unplaced_videos
    placed = [turn.placed(_joined([*unplaced * (index == first), *turn.pieces])) for index, turn in enumerate(turns)]
    return Draft(kind, tuple(placed), images, videos)


def _with_answer_markers_as_text(turns: Sequence[RawTurn], marker: Slot, listed: Sequence[Piece]) -> Sequence[RawTurn]:
    """An answer's markers place media only if the questions mark theirs, and leave some over."""
    asked = [piece for turn in turns if turn.role != "assistant" for piece in turn.pieces if _slot(piece)]
    if asked and asked.count(marker) < len(listed) and not set(listed) <= set(asked):
        return turns

    def with_text(turn: RawTurn) -> RawTurn:
        if listed and not asked and not any(isinstance(piece, str) and piece.strip() for piece in turn.pieces):
            return turn  # the picture is the whole answer
        text = LiteralText(f"<{marker.modality}>")
        return replace(turn, pieces=[text if piece is marker else piece for piece in turn.pieces])

    return [with_text(turn) if turn.role == "assistant" else turn for turn in turns]


def is_markup(piece: Piece) -> TypeGuard[str]:
    return isinstance(piece, str) and not isinstance(piece, LiteralText)


def _with_inline_images(turn: RawTurn) -> list[Piece]:
    pieces: list[Piece] = []
    for piece in turn.pieces:
        if is_markup(piece):
            pieces += [ImageRef(run) if index % 2 else run for index, run in enumerate(_INLINE_IMAGE.split(piece))]
        else:
            pieces.append(piece)
    return pieces


def _refuse_unread_markers(pieces: Sequence[Piece], has_images: bool, unplaced: bool) -> None:
    """Read as text, these would lose an image or its place."""
    for text in filter(is_markup, pieces):
        if unplaced and (found := _OTHER_MARKER.search(text)):
            raise RowError("unknown marker", f"the text has {found[0]}. Mark each image with <image>, in order.")
        if not has_images and (found := _PATH_IN_CONTROL_TOKENS.search(text)) and looks_like_media(found[1]):
            raise RowError("unknown marker", f"the text has {found[0][:300]}. Write <img>path</img> in a user turn.")


def _in_order[Ref: (ImageRef, VideoRef)](
    slot: Slot, pieces: Sequence[Piece], listed: tuple[Ref, ...]
) -> tuple[tuple[Ref, ...], int]:
    """The media of one modality in the order of their places, and how many of them have no place yet."""
    places = [piece for piece in pieces if _slot(piece) == slot]
    if not places:
        return listed, len(listed)
    if tuple(places) == listed:  # named both in the parts and in the row's list
        return listed, 0
    if places.count(slot) != len(listed):
        paths = [ref.location[:200] for ref in listed[:3] if isinstance(ref.location, str)]
        brought = len(places) - places.count(slot)
        raise _mismatch(slot, len(places), len(listed) + brought, f" ({', '.join(paths)})" if paths else "")
    remaining = iter(listed)
    return tuple(next(remaining) if place == slot else place for place in places), 0  # type: ignore[misc]


def _joined(pieces: Sequence[Piece]) -> tuple[Part, ...]:
    """Slots and objects, and the text between them with no empty or adjacent strings."""
    parts: list[Part] = []
    run: list[str] = []
    for piece in pieces:
        if isinstance(piece, str):
            run.append(piece)
        else:
            parts += [
                "".join(run),
                piece if isinstance(piece, Reference | Box | Point | Weight) else _slot(piece) or "",
            ]
            run = []
    return tuple(part for part in [*parts, "".join(run)] if part != "")
