"""Recognises each row's dialect from its fields, and reads it."""

from collections import Counter
from collections.abc import Set
from functools import cache
from typing import Any

from megatron_patch.data.sources.columns import Columns
from megatron_patch.data.sources.dialects import documents
from megatron_patch.data.sources.dialects.conversation import (
    ANSWERS,
    TURN_LISTS,
    read_conversation,
    read_instruction,
    read_vqa,
)
from megatron_patch.data.sources.draft import Draft, RowMedia, refuse_segments, require_no_stray_media, take_media
from megatron_patch.data.sources.fields import PROMPTS, REASONING, RESPONSES, Fields, as_id, as_list, show
from megatron_patch.data.sources.row import RowError
from megatron_patch.registry import DIALECTS, PAYLOADS, Dialect

# Ids, and sizes that are measured anyway.
_REDUNDANT = ("question_id", "image_id", "image_wh", "width", "height", "width_list", "height_list")


def _has(names: Set[str], *wanted: str) -> bool:
    return not names.isdisjoint(wanted)


def _is_conversation(names: Set[str], row: Fields) -> bool:
    return _has(names, *TURN_LISTS) or any(isinstance(entry, dict) for entry in as_list(row.left.get("texts")))


def _is_vqa(names: Set[str], row: Fields) -> bool:
    return _has(names, *PROMPTS, "context") and _has(names, *ANSWERS) and not _cannot_be_vqa(names)


def _is_instruction(names: Set[str], row: Fields) -> bool:
    return _cannot_be_vqa(names) or (_has(names, *PROMPTS) and (_has(names, *RESPONSES) or not row.needs_answer))


def _cannot_be_vqa(names: Set[str]) -> bool:
    """An instruction with fields that VQA lacks. A VQA answer is bare text."""
    if not _has(names, *RESPONSES):
        return False
    if _has(names, *PROMPTS, "input") and _has(names, "history", "input", "response", "output", "completion"):
        return True
    return _has(names, *PROMPTS) and "answers" not in names and _has(names, "objects", *REASONING)


CONVERSATION = Dialect(_is_conversation, read_conversation, "`messages`, `conversations`")
VQA = Dialect(_is_vqa, read_vqa, "`question` and `answer`")
INSTRUCTION = Dialect(_is_instruction, read_instruction, "`query` and `response`")
CAPTIONS = Dialect(lambda names, _: _has(names, *documents.CAPTIONS), documents.read_captions, "`caption`")
MATCHED_SENTENCES = Dialect(lambda names, _: "text_list" in names, documents.read_matched_sentences)
PARALLEL_LISTS = Dialect(lambda names, _: "texts" in names, documents.read_parallel_lists, finds_own_media=True)
TEXT = Dialect(lambda names, _: _has(names, *documents.TEXTS), documents.read_text, "`text`")


@cache
def _first_to_last(registered: int) -> list[Dialect]:
    """Kept for as long as that many are `registered`, since every row asks."""
    return list(DIALECTS.values())[::-1]


def _dialect(names: Set[str], row: Fields) -> Dialect | None:
    return next((each for each in _first_to_last(len(DIALECTS)) if each.recognises(names, row)), None)


def is_row(value: Any) -> bool:
    try:
        row = Fields(value, "the row")
    except RowError:
        return isinstance(value, dict)  # a faulty row, which is rejected when it is read
    return _dialect(row.names, row) is not None


def take_id(row: Fields) -> str | None:
    # `question_id` stays in the row, where it tells a question from a caption.
    is_of_an_image = any(row.has(*each.image_fields) for each in _first_to_last(len(DIALECTS)))
    fallback = "image_id" if is_of_an_image and not row.has("question_id") else "question_id"
    return as_id(row.take_first("id", "uid", "uuid", "sample_id")) or as_id(row.left.get(fallback))


def read_row(
    row: Fields, as_kind: str | None = None, columns: Columns | None = None, changes: Counter[str] | None = None
) -> list[Draft]:
    """The row's samples: one, unless it has several captions."""
    row.refuse_unsupported()
    # Tables give every row every column, so filled fields decide. Empty ones only choose who reports the fault.
    dialect = _dialect(row.left.keys(), row) or _dialect(row.names, row)
    if dialect is None:
        *hints, last = (each.hint for each in _first_to_last(len(DIALECTS)) if each.hint)
        fields = show(sorted(row.names))
        raise RowError("unknown dialect", f"the row's fields are {fields}. Give {', '.join(hints)}, or {last}.")
    if dialect is CAPTIONS and row.has(*documents.TEXTS):
        raise RowError("ambiguous row", "the row has both a caption and a text. Keep the one to train on.")
    media = RowMedia((), ()) if dialect.finds_own_media else take_media(row)
    drafts = dialect.read(row, media)
    if isinstance(drafts, dict):
        row.left |= drafts
        row.names |= drafts.keys()
        drafts = read_conversation(row, media)
    if as_kind and drafts[0].kind != as_kind:
        drafts = [PAYLOADS[as_kind].converted(row, drafts)]
    row.require_usual_loss(trained=True)
    if drafts[0].videos:
        refuse_segments(row)
    elif not drafts[0].images:
        require_no_stray_media(row)
    for name in _REDUNDANT:
        row.take(name)
    row.finish()
    return drafts
