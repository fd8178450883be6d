"""ms-swift's `objects`: names, boxes and points that stand in the turns as <ref-object> and <bbox>."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron_patch.data.record import Box, Kind, Point, Reference
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.fields import Fields, as_id, as_list, as_text, show
from megatron_patch.data.sources.geometry import as_coordinates, take_normalised, take_size
from megatron_patch.data.sources.json_text import parse_row
from megatron_patch.data.sources.media_fields import RowMedia
from megatron_patch.data.sources.placement import Piece, RawTurn, is_markup, place_media
from megatron_patch.data.sources.row import RowError

_CAUSE = "bad grounding objects"
_PLACEHOLDER = re.compile("(<ref-object>|<bbox>)")


def place_objects(kind: Kind, turns: Sequence[RawTurn], media: RowMedia, row: Fields) -> Draft:
    """Places the media too. Placeholders take the entries in order, through all the turns."""
    objects = _take_objects(row)
    if objects is None:
        return place_media(kind, turns, media)
    normalised = take_normalised(objects)
    entries: dict[str, Sequence[Piece]] = {"<ref-object>": _references(objects), "<bbox>": _locations(objects)}
    objects.finish("objects.")
    _require_one_each(entries, turns)
    waiting = {placeholder: iter(listed) for placeholder, listed in entries.items()}

    def filled(piece: Piece) -> list[Piece]:
        if not is_markup(piece):
            return [piece]
        return [next(waiting[run]) if run in waiting else run for run in _PLACEHOLDER.split(piece)]

    turns = [replace(turn, pieces=[each for piece in turn.pieces for each in filled(piece)]) for turn in turns]
    draft = place_media(kind, turns, media)
    return replace(draft, normalised=normalised, stated_size=take_size(row) if len(draft.images) == 1 else None)


def _take_objects(row: Fields) -> Fields | None:
    value = row.take("objects")
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # JSON inside a table's cell
        value = parse_row(value)
    if not value:
        return None
    if not isinstance(value, dict):
        raise RowError(_CAUSE, f"`objects` is {show(value)}. Write it as one object with the lists `ref` and `bbox`.")
    objects = row.inner(value, "`objects`")
    return objects if objects.left else None


def _references(objects: Fields) -> list[Reference]:
    names = [as_text(name, "an entry of `ref`") for name in as_list(objects.take("ref"))]
    if not all(name.strip() for name in names):
        raise RowError(_CAUSE, "an entry of `ref` is empty. Name the object.")
    return list(map(Reference, names))


def _locations(objects: Fields) -> list[Box | Point]:
    listed = as_list(objects.take("bbox"))
    if listed and not isinstance(listed[0], list):
        listed = [listed]
    images = as_list(objects.take("image_id")) or [0] * len(listed)
    if len(images) != len(listed):
        raise RowError(_CAUSE, f"`image_id` has {len(images)} entries and `bbox` {len(listed)}. Give one for each.")
    return list(map(_location, listed, images))


def _location(value: Any, image: Any) -> Box | Point:
    index = as_id(image) or ""
    if not re.fullmatch("[0-9]{1,9}", index):
        raise RowError(_CAUSE, f"`image_id` holds {show(image)}. Give the image's place in `images`, from 0.")
    x, y, *far = as_coordinates(value, "an entry of `bbox`", (4, 2))
    return Box(int(index), (x, y, far[0], far[1])) if far else Point(int(index), (x, y))


def _require_one_each(entries: dict[str, Sequence[Piece]], turns: Sequence[RawTurn]) -> None:
    if any(_PLACEHOLDER.search(turn.reasoning or "") for turn in turns):
        raise RowError(_CAUSE, "separate reasoning holds a placeholder. Write it into the answer, in <think> tags.")
    texts = [piece for turn in turns for piece in turn.pieces if is_markup(piece)]
    for placeholder, listed in entries.items():
        if (count := sum(text.count(placeholder) for text in texts)) != len(listed):
            raise RowError(
                "placeholders and objects differ",
                f"the text has {count} {placeholder} for {len(listed)} in `objects`. Give one for each.",
            )
