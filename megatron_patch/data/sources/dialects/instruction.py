"""A prompt and a response, after any history: ms-swift's `query`, LLaMA-Factory's Alpaca rows, TRL's `prompt`."""

import re
from typing import Any

from megatron_patch.data.record import Role
from megatron_patch.data.sources.dialects.content import ContentReader
from megatron_patch.data.sources.dialects.conversation import chat_draft, read_turns
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.fields import PROMPTS, RESPONSES, Fields, as_list, as_text, is_empty, show
from megatron_patch.data.sources.media_fields import RowMedia
from megatron_patch.data.sources.placement import RawTurn
from megatron_patch.data.sources.row import RowError

_ONE_OPTION = re.compile(r"(option|choice)_?[a-h\d]")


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
