"""A prompt and a response: ms-swift's `query`, Alpaca rows, TRL's `prompt`, and questions with several answers."""

import re
from dataclasses import replace
from typing import Any

from megatron_patch.data.record import Role
from megatron_patch.data.sources.dialects.content import ContentReader
from megatron_patch.data.sources.dialects.conversation import chat_draft, has_content, read_turns, take_system
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.media_fields import RowMedia
from megatron_patch.data.sources.placement import RawTurn, place_media
from megatron_patch.data.sources.row import (
    PROMPTS,
    RESPONSES,
    Fields,
    RowError,
    as_list,
    as_number,
    as_text,
    is_empty,
    show,
)

_ONE_OPTION = re.compile(r"(option|choice)_?[a-h\d]")
ANSWERS = ("answers", "answer", "multiple_choice_answer")


def refuse_prompt_extras(row: Fields) -> None:
    """The answer depends on these, and each dataset has its own way to show them."""
    extras = ("choices", "options", "candidates", "multiple_choices", "context", "passage", "hint")
    lettered = ["a"] if row.has("a") and row.has("b") else filter(_ONE_OPTION.fullmatch, row.left)
    row.refuse(
        (*extras, *lettered), "question in several fields", "Write it into the question's text, or remove the field."
    )


def read_instruction(row: Fields, media: RowMedia) -> list[Draft]:
    refuse_prompt_extras(row)
    content = ContentReader(row, media)
    turns = []
    history = row.take("history")
    if isinstance(history, str) and history in ("", "[]"):
        history = None
    for pair in as_list(history):
        if isinstance(pair, dict):
            turns += read_turns([pair], row, content)
        elif isinstance(pair, list) and len(pair) == 2:
            turns += _turns("user", pair[0], row, content) + _turns("assistant", pair[1], row, content)
        else:
            raise RowError("bad history", f"`history` holds {show(pair)}. Give a list of [query, response] pairs.")
    prompt, extra = row.take(*PROMPTS), row.take("input")
    if not is_empty(extra):  # joined as LLaMA-Factory joins them
        prompt = extra if is_empty(prompt) else f"{as_text(prompt, 'the prompt')}\n{as_text(extra, '`input`')}"
    turns += _turns("user", prompt, row, content)
    if row.needs_answer or row.has(*RESPONSES):
        turns += _turns("assistant", row.take_first(*RESPONSES), row, content)
    return [chat_draft(row, turns, media)]


def _turns(role: Role, value: Any, row: Fields, content: ContentReader) -> list[RawTurn]:
    if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
        return read_turns(value, row, content)
    return [RawTurn(role, content.read(value, "the prompt" if role == "user" else "the response"))]


def read_vqa(row: Fields, media: RowMedia) -> list[Draft]:
    # Energon's VQASample calls its question `context`.
    asked = row.take(*PROMPTS) if row.has(*PROMPTS) else row.take("context")
    refuse_prompt_extras(row)
    row.refuse(("history", "input"), "question in several fields", "Write the row as a conversation.")
    question = RawTurn("user", ContentReader(row, media).read(asked, "the question"))
    if not has_content(question) and not (media.images or media.videos):
        raise RowError("no question", "the question is empty. Fill it in, or remove the row.")
    answers, weights = _answers(row)
    draft = place_media("vqa", [*take_system(row, media), question], media)
    return [replace(draft, answers=answers, answer_weights=weights)]


def _answers(row: Fields) -> tuple[tuple[str, ...], tuple[float, ...]]:
    plural = row.has("answers")
    given = row.take_first(*ANSWERS)
    if is_empty(given) and not row.needs_answer:
        return (), ()
    if not plural and len(as_list(given)) in (2, 4) and all(isinstance(n, int | float) for n in given):
        raise RowError(
            "ambiguous row",
            f"`answer` is {show(given)}, which may be a point, a box or several answers. "
            "Write a point or a box as a string, or name the field `answers`.",
        )
    weights = as_list(row.take("answer_weights", "weights", "answer_scores", "scores"))
    if isinstance(row.left.get("weight"), list) and not weights:
        weights = row.take("weight")
    if plural and isinstance(given, dict) and all(isinstance(n, int | float) for n in given.values()):
        given = [{"answer": answer, "weight": weight} for answer, weight in given.items()]
    entries = [_entry(entry, row) for entry in as_list(given)]
    if own_weights := [weight for _, weight in entries if not is_empty(weight)]:
        if weights:
            raise RowError("ambiguous row", "the answers are weighted twice. Keep one set of weights.")
        weights = own_weights
    answers = tuple(as_text(answer, "an answer") for answer, _ in entries)
    if not answers or not all(answer.strip() for answer in answers):
        raise RowError("no answer", "an answer is missing or empty. Fill it in, or remove it.")
    numbers = tuple(as_number(weight, "an answer's weight") for weight in weights)
    if numbers and (len(numbers) != len(answers) or not any(numbers)):
        raise RowError(
            "bad answer weights",
            f"there are {len(answers)} answer(s) and {len(numbers)} weight(s). Give one for each, not all zero.",
        )
    return answers, numbers


def _entry(entry: Any, row: Fields) -> tuple[Any, Any]:
    if not isinstance(entry, dict):
        return entry, None
    fields = row.inner(entry, "an answer")
    answer, weight = fields.take("answer", "text"), fields.take("weight", "score")
    fields.take("answer_id")
    fields.finish("answers.")
    return answer, weight
