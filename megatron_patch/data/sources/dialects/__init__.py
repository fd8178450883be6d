"""Recognises each row's dialect from its fields, and reads it."""

from collections.abc import Callable, Set
from typing import Any

from megatron_patch.data.sources.dialects import documents
from megatron_patch.data.sources.dialects.conversation import TURN_LISTS, read_conversation
from megatron_patch.data.sources.dialects.instruction import ANSWERS, read_instruction, read_vqa
from megatron_patch.data.sources.dialects.regions import read_regions, whole_image_regions
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.media_fields import RowMedia, refuse_segments, require_no_stray_media, take_media
from megatron_patch.data.sources.row import PROMPTS, REASONING, RESPONSES, Fields, RowError, as_id, as_list, show

Reader = Callable[[Fields, RowMedia], list[Draft]]

# Ids, and sizes that are measured anyway.
_REDUNDANT = ("question_id", "image_id", "image_wh", "width", "height", "width_list", "height_list")


def _reader(names: Set[str], row: Fields) -> Reader | None:
    def has(*wanted: str) -> bool:
        return not names.isdisjoint(wanted)

    if has(*TURN_LISTS) or any(isinstance(entry, dict) for entry in as_list(row.left.get("texts"))):
        return read_conversation
    if has(*PROMPTS, "input") and has(*RESPONSES) and has("history", "input", "response", "output", "completion"):
        return read_instruction
    if has(*PROMPTS) and has(*RESPONSES) and not has("answers") and has("objects", *REASONING):
        return read_instruction  # since a VQA answer is bare text
    if has(*PROMPTS, "context") and has(*ANSWERS):
        return read_vqa
    if has(*PROMPTS) and has(*RESPONSES):
        return read_instruction
    if has(*PROMPTS) and not row.needs_answer:
        return read_instruction
    if has(*documents.CAPTIONS):
        return documents.read_captions
    if has("text_list"):
        return documents.read_matched_sentences
    if has("texts"):
        return documents.read_parallel_lists
    if has(*documents.TEXTS):
        return documents.read_text
    return read_regions if has("regions") or (has("boxes") and has("phrases")) else None


def is_row(value: Any) -> bool:
    try:
        row = Fields(value, "the row")
    except RowError:
        return isinstance(value, dict)  # a faulty row, which is rejected when it is read
    return _reader(row.names, row) is not None


def take_id(row: Fields) -> str | None:
    # `question_id` stays in the row, where it tells a question from a caption.
    fallback = "image_id" if row.has("regions", "boxes") and not row.has("question_id") else "question_id"
    return as_id(row.take_first("id", "uid", "uuid", "sample_id")) or as_id(row.left.get(fallback))


def read_row(row: Fields, as_regions: bool = False) -> list[Draft]:
    """The row's samples: one, unless it has several captions."""
    row.refuse_unsupported()
    # Tables give every row every column, so filled fields decide. Empty ones only choose who reports the fault.
    reader = _reader(row.left.keys(), row) or _reader(row.names, row)
    if reader is None:
        raise RowError(
            "unknown dialect",
            f"the row's fields are {show(sorted(row.names))}. Give `messages`, `conversations`, "
            "`question` and `answer`, `query` and `response`, `caption`, `text`, or `regions`.",
        )
    if reader is documents.read_captions and row.has(*documents.TEXTS):
        raise RowError("ambiguous row", "the row has both a caption and a text. Keep the one to train on.")
    drafts = reader(row, RowMedia((), ()) if reader is documents.read_parallel_lists else take_media(row))
    if as_regions and reader is not read_regions:
        drafts = [whole_image_regions(row, drafts)]
    row.require_usual_loss(trained=True)
    if drafts[0].videos:
        refuse_segments(row)
    elif not drafts[0].images:
        require_no_stray_media(row)
    for name in _REDUNDANT:
        row.take(name)
    row.finish()
    return drafts
