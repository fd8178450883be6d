"""One turn's content: a string with markers, or a list of parts as OpenAI, transformers and XTuner write them."""

from typing import Any

from megatron_patch.data.sources.fields import LOSS_FIELDS, Fields, as_text, show
from megatron_patch.data.sources.media_fields import RowMedia, image_ref, refuse_segments, video_ref, with_rates
from megatron_patch.data.sources.placement import IMAGE, VIDEO, LiteralText, Piece, split_markers
from megatron_patch.data.sources.row import RowError

_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}


def literal_part(text: Any) -> dict[str, Any]:
    """For formats that have no markers."""
    return {"type": "text", "text": text, "literal": True}


class ContentReader:
    """Reads the turns of one row, in order."""

    def __init__(self, row: Fields, media: RowMedia) -> None:
        self._row, self._media = row, media
        self._listed = {IMAGE: 0, VIDEO: 0}  # parts so far that stand for one of the row's listed media

    def read(self, content: Any, what: str) -> list[Piece]:
        if isinstance(content, dict):
            content = [content]
        if not isinstance(content, list):
            return split_markers([as_text(content, what)], self._media)
        parts = [self._row.inner(part, f"a part of {what}") for part in content]
        literal = [part.take("literal") is True for part in parts]
        pieces = [self._piece(part) for part in parts]
        for part in parts:
            part.refuse(LOSS_FIELDS, "loss flags or weights", "A turn is trained whole. Remove the field.")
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
        if location and kind == "image":
            return image_ref(location, part)
        if location:
            return with_rates((video_ref(location, part),), part)[0]
        slot = IMAGE if kind == "image" else VIDEO
        if slot == VIDEO:
            part.refuse(("fps", "sample_fps"), "ambiguous row", "Give it in the row, beside the list of videos.")
            refuse_segments(part)
        if part.take("index") not in (None, self._listed[slot]):
            raise RowError("ambiguous row", f"the {kind} parts' `index` values are out of order. Reorder the list.")
        self._listed[slot] += 1
        return slot
