"""What a turn holds: a string with markers, or a list of parts as OpenAI, transformers and XTuner write them.

ms-swift's `objects` are names, boxes and points that stand in it as <ref-object> and <bbox>.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_patch.data.record import Box, Point, Reference
from megatron_patch.data.sources.draft import (
    Draft,
    RowMedia,
    image_ref,
    looks_like_media,
    refuse_segments,
    video_ref,
    with_rates,
)
from megatron_patch.data.sources.fields import (
    Fields,
    as_coordinates,
    as_id,
    as_json,
    as_list,
    as_text,
    show,
    take_normalised,
    take_size,
)
from megatron_patch.data.sources.placement import (
    IMAGE,
    VIDEO,
    LiteralText,
    Piece,
    RawTurn,
    is_markup,
    place_media,
    split_markers,
)
from megatron_patch.data.sources.row import LOSS_FIELDS, RowError

_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
_CAUSE = "bad grounding objects"
PLACEHOLDER = re.compile("(<ref-object>|<bbox>)")
_API_TYPE = re.compile("(.*_)?(tool|function|thinking|reasoning|audio|refusal)(_.*)?")  #: of parts that are not read
_PART_SETTINGS = {"literal", "min_pixels", "max_pixels", "fps"}
_TEXT_PART_FIELDS = {"type", "text", "content", "value", "literal", "index", "annotations", "logprobs", "cache_control"}


class Filled(list[Piece]):
    """Content from a template, whose markers have been read."""


def is_structured(answer: Any, row: Fields) -> bool:
    """Whether an answer is data, to be trained as JSON, and not text or content parts."""
    entries = as_list(answer)
    if not isinstance(answer, dict | list) or all(isinstance(entry, str) for entry in entries):
        return False
    parts = [row.inner(entry, "an answer").left if isinstance(entry, dict) else {} for entry in entries]
    types = [str(part.get("type")).lower() for part in parts]
    for part, name in zip(parts, types, strict=True):
        if _TYPES.get(name) == "text" and (lost := sorted(part.keys() - {*_TEXT_PART_FIELDS, *LOSS_FIELDS, *_TYPES})):
            raise RowError("ambiguous row", f"an answer's text part also has `{lost[0]}`. Write data as a JSON string.")
    if any(name in _TYPES or _API_TYPE.fullmatch(name) for name in types):
        return False
    names = [" ".join(part.keys() - _PART_SETTINGS) for part in parts]  # a part without a type has one field
    are_texts = len(names) > 1 and set(names) == {"text"}  # as parts, they would be run together
    return are_texts or not all(name in _TYPES for name in names)


def literal_part(text: Any) -> dict[str, Any]:
    """For formats that have no markers."""
    return {"type": "text", "text": text, "literal": True}


class ContentReader:
    """Reads the turns of one row, in order."""

    def __init__(self, row: Fields, media: RowMedia) -> None:
        self._row, self._media = row, media
        self._listed = {IMAGE: 0, VIDEO: 0}  # parts so far that stand for one of the row's listed media

    def read(self, content: Any, what: str, is_answer: bool = False) -> list[Piece]:
        if isinstance(content, Filled):
            return content
        if is_answer and is_structured(content, self._row):
            content = as_json(content)
        if isinstance(content, dict):
            content = [content]
        if not isinstance(content, list):
            return split_markers([as_text(content, what)], self._media)
        parts = [self._row.inner(part, f"a part of {what}") for part in content]
        literal = [part.take("literal") is True for part in parts]
        pieces = [self._piece(part) for part in parts]
        for part in parts:
            part.refuse(LOSS_FIELDS, "loss flags or weights", "Give it in the turn, and each part a turn.")
            part.finish("content.")
        if any(literal):
            if not all(is_literal for is_literal, p in zip(literal, pieces, strict=True) if isinstance(p, str)):
                raise RowError("ambiguous row", f"only some text parts of {what} are `literal`. Mark all or none.")
            return [LiteralText(piece) if isinstance(piece, str) else piece for piece in pieces]
        return split_markers(pieces, self._media)

    def _piece(self, part: Fields) -> Piece:
        named = part.take("type") or next((name for name in part.left if name in _TYPES), None)
        kind = _TYPES.get(str(named).lower())
        if kind is None:
            raise RowError("unknown content part", f"a part has the type {show(named)}. Use text, image or video.")
        others = [name for name in ("text", "image", "image_url", "video", "video_url") if _TYPES[name] != kind]
        part.refuse(others, "ambiguous row", f"Give it a part of its own, apart from the {kind}.")
        if kind == "text":
            return as_text(part.take("text", "content", "value"), "a text part")
        location = part.take(kind, f"{kind}_url", "url", "path", "base64", "content", "value")
        if not location and (isinstance(part.left.get("source"), dict) or looks_like_media(part.left.get("source"))):
            location = part.take("source")
        if kind == "video":
            refuse_segments(part)
        if location and kind == "image":
            return image_ref(location, part)
        if location:
            return with_rates((video_ref(location, part),), part)[0]
        slot = IMAGE if kind == "image" else VIDEO
        if slot == VIDEO:
            part.refuse(("fps", "sample_fps"), "ambiguous row", "Give it in the row, beside the list of videos.")
        if part.take("index") not in (None, self._listed[slot]):
            raise RowError("ambiguous row", f"the {kind} parts' `index` values are out of order. Reorder the list.")
        self._listed[slot] += 1
        return slot


def place_objects(kind: str, turns: Sequence[RawTurn], media: RowMedia, row: Fields) -> Draft:
    """Places the media too. Placeholders take the entries in order, through all the turns."""
    given = row.take("objects")
    objects = _from_list(given, row) if isinstance(given, list) else row.inner(given or {}, "`objects`")
    if not objects.left:
        return place_media(kind, turns, media)
    scale = 1
    if objects.left.get("bbox_type") == "norm1000":
        scale, objects.left["bbox_type"] = 1000, "norm1"
    normalised = take_normalised(objects)
    entries: dict[str, Sequence[Piece]] = {"<ref-object>": _references(objects), "<bbox>": _locations(objects, scale)}
    objects.finish("objects.")
    _require_one_each(entries, turns)
    waiting = {placeholder: iter(listed) for placeholder, listed in entries.items()}

    def filled(piece: Piece) -> list[Piece]:
        if not is_markup(piece):
            return [piece]
        return [next(waiting[run]) if run in waiting else run for run in PLACEHOLDER.split(piece)]

    turns = [replace(turn, pieces=[each for piece in turn.pieces for each in filled(piece)]) for turn in turns]
    draft = place_media(kind, turns, media)
    return replace(draft, normalised=normalised, stated_size=take_size(row) if len(draft.images) == 1 else None)


def _from_list(listed: list[Any], row: Fields) -> Fields:
    """ms-swift 2 lists the objects, each with its own fields."""
    entries = [row.inner(entry, "an entry of `objects`") for entry in listed]
    types = {str(entry.take("bbox_type") or "real").replace("_", "") for entry in entries}
    if len(types) > 1:
        raise RowError(_CAUSE, "the entries of `objects` differ in their `bbox_type`. Give them the same.")
    objects = {
        "ref": [entry.take("caption") for entry in entries if entry.has("caption")],
        "image_id": [entry.take("image") or 0 for entry in entries],
        "bbox": [as_list(entry.take("bbox")) for entry in entries],
        "bbox_type": types.pop(),
    }
    for entry in entries:
        entry.finish("objects.")
    return row.inner(objects, "`objects`")


def _references(objects: Fields) -> list[Reference]:
    names = [as_text(name, "an entry of `ref`") for name in as_list(objects.take("ref"))]
    if not all(name.strip() for name in names):
        raise RowError(_CAUSE, "an entry of `ref` is empty. Name the object.")
    return list(map(Reference, names))


def _locations(objects: Fields, scale: int) -> list[Box | Point]:
    listed = as_list(objects.take("bbox"))
    if listed and not isinstance(listed[0], list):
        listed = [listed]
    images = as_list(objects.take("image_id")) or [0] * len(listed)
    if len(images) != len(listed):
        raise RowError(_CAUSE, f"`image_id` has {len(images)} entries and `bbox` {len(listed)}. Give one for each.")
    return [_location(value, image, scale) for value, image in zip(listed, images, strict=True)]


def _location(value: Any, image: Any, scale: int) -> Box | Point:
    index = as_id(image) or ""
    if not re.fullmatch("[0-9]{1,9}", index):
        raise RowError(_CAUSE, f"`image_id` holds {show(image)}. Give the image's place in `images`, from 0.")
    x, y, *far = (number / scale for number in as_coordinates(value, "an entry of `bbox`", (4, 2)))
    return Box(int(index), (x, y, far[0], far[1])) if far else Point(int(index), (x, y))


def _require_one_each(entries: dict[str, Sequence[Piece]], turns: Sequence[RawTurn]) -> None:
    if any(PLACEHOLDER.search(turn.reasoning or "") for turn in turns):
        raise RowError(_CAUSE, "separate reasoning holds a placeholder. Write it into the answer, in <think> tags.")
    if any(PLACEHOLDER.search(call.arguments) for turn in turns for call in turn.calls):
        raise RowError(_CAUSE, "a call's arguments hold a placeholder. Write the name or the numbers in its place.")
    texts = [piece for turn in turns for piece in turn.pieces if is_markup(piece)]
    for placeholder, listed in entries.items():
        if (count := sum(text.count(placeholder) for text in texts)) != len(listed):
            raise RowError(
                "placeholders and objects differ",
                f"the text has {count} {placeholder} for {len(listed)} in `objects`. Give one for each.",
            )
