"""Recognises each row's dialect from its fields, and reads it."""

from collections import Counter
from collections.abc import Set
from dataclasses import replace
from functools import cache
from typing import Any

from megatron_patch.data.sources.dialects import documents
from megatron_patch.data.sources.dialects.advice import options_to_try, other_training
from megatron_patch.data.sources.dialects.conversation import (
    ANSWERS,
    QUESTION_LISTS,
    TURN_LISTS,
    read_conversation,
    read_instruction,
    read_vqa,
    take_system,
)
from megatron_patch.data.sources.dialects.named import fill_turns, with_system
from megatron_patch.data.sources.dialects.tools import take_tools
from megatron_patch.data.sources.dialects.weights import refuse_row_weight
from megatron_patch.data.sources.draft import (
    MEDIA_FIELDS,
    Draft,
    RowMedia,
    refuse_segments,
    require_no_stray_media,
    take_media,
    take_named_media,
)
from megatron_patch.data.sources.fields import PROMPTS, REASONING, RESPONSES, Fields, as_id, as_list
from megatron_patch.data.sources.placement import RawTurn, place_media
from megatron_patch.data.sources.reading import Columns
from megatron_patch.data.sources.row import RowError
from megatron_patch.registry import DIALECTS, PAYLOADS, Dialect

# Ids, and sizes that are measured anyway.
_REDUNDANT = ("question_id", "image_id", "image_wh", "width", "height", "width_list", "height_list")
# Any other field beside a `response` may be its question.
_BESIDE_A_DOCUMENT = {"response", "id", "split", "source", *MEDIA_FIELDS, *_REDUNDANT}


def _has(names: Set[str], *wanted: str) -> bool:
    return not names.isdisjoint(wanted)


def _has_turns(names: Set[str], row: Fields) -> bool:
    return _has(names, *TURN_LISTS) or any(isinstance(entry, dict) for entry in as_list(row.left.get("texts")))


def _is_conversation(names: Set[str], row: Fields) -> bool:
    # An object with `questions` and no media is a whole file's list of rows.
    lists_questions = any(isinstance(row.left.get(name), list | dict) for name in QUESTION_LISTS)
    is_otherwise_read = _has(names, *PROMPTS, *documents.CAPTIONS, *documents.TEXTS, "texts")
    return _has_turns(names, row) or (lists_questions and _has(row.names, *MEDIA_FIELDS) and not is_otherwise_read)


def _is_vqa(names: Set[str], row: Fields) -> bool:
    if _has(names, "query", "question") and not _has(row.names, *ANSWERS, *RESPONSES, *documents.TEXTS):
        return isinstance(row.left.get("label"), str | list)  # as in ChartQA; a number is a class's index
    return _has(names, *PROMPTS, "context") and _has(names, *ANSWERS) and not _cannot_be_vqa(names)


def _is_text(names: Set[str], row: Fields) -> bool:
    return _has(names, *documents.TEXTS) or ("response" in names and row.names <= _BESIDE_A_DOCUMENT)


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
TEXT = Dialect(_is_text, documents.read_text, "`text`")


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
    columns, changes = columns or Columns(), Counter() if changes is None else changes
    drafts = _read(row, _follow(columns, row, changes))
    if as_kind and drafts[0].kind != as_kind:
        drafts = [PAYLOADS[as_kind].converted(row, drafts)]
    refuse_row_weight(row)
    if drafts[0].videos:
        refuse_segments(row)
    elif not drafts[0].images:
        require_no_stray_media(row)
    for name in _REDUNDANT:
        row.take(name)
    row.finish()
    return drafts if columns.system is None else [with_system(draft, columns.system, changes) for draft in drafts]


def _follow(columns: Columns, row: Fields, changes: Counter[str]) -> RowMedia | None:
    """Rewrites the row as the user asks. Returns its media, if that took them out."""
    has_turns = _has_turns(row.left.keys(), row)
    media = None
    if columns.images and not (has_turns and not row.has(*(name.strip().lower() for name in columns.images))):
        media = take_named_media(row, columns.images)
        row.names.add("images")
    if (columns.question or columns.answer) and has_turns and not row.has(*columns.in_templates):
        changes["rows with their own turns, to which no template applies"] += 1
    elif columns.question or columns.answer:
        media = media or take_media(row)
        fill_turns(row, columns, media, changes)
    return media


def _read(row: Fields, media: RowMedia | None) -> list[Draft]:
    row.refuse_unsupported()
    dialect = _dialect(row.left.keys(), row)
    if dialect is None and not row.needs_answer:
        media = media or take_media(row)
        if media.images or media.videos:  # the question is added later
            draft = place_media("chat", [*take_system(row, media), RawTurn("user", [])], media)
            return [replace(draft, tools=take_tools(row))]
    # Tables give every row every column, so filled fields decide. Empty ones only choose who reports the fault.
    dialect = dialect or _dialect(row.names, row)
    if dialect is None:
        *hints, last = (each.hint for each in _first_to_last(len(DIALECTS)) if each.hint)
        known = f"Or give {', '.join(hints)}, or {last}."
        raise RowError("unknown dialect", f"{row.describe()}. {other_training(row)}{options_to_try(row)} {known}")
    if dialect is CAPTIONS and row.has(*documents.TEXTS):
        raise RowError("ambiguous row", "the row has both a caption and a text. Keep the one to train on.")
    media = media or (RowMedia((), ()) if dialect.finds_own_media else take_media(row))
    drafts = dialect.read(row, media)
    if isinstance(drafts, dict):
        row.left |= drafts
        row.names |= drafts.keys()
        return read_conversation(row, media)
    return drafts
