"""A list of messages as turns: their roles, reasoning, calls and weights."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from megatron_patch.data.record import Role
from megatron_patch.data.sources.dialects.content import ContentReader
from megatron_patch.data.sources.dialects.tools import CALLS, call_turn, result_turn
from megatron_patch.data.sources.dialects.weights import with_weight
from megatron_patch.data.sources.draft import looks_like_media
from megatron_patch.data.sources.fields import (
    CONTENT_FIELDS,
    NOTHING,
    PROMPTS,
    REASONING,
    RESPONSES,
    ROLE_FIELDS,
    Fields,
    as_list,
    as_text,
    is_empty,
    show,
)
from megatron_patch.data.sources.placement import RawTurn
from megatron_patch.data.sources.row import RowError

_CALL_ROLES = ("tool_call", "function_call")
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "pretrain", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "tool_response", "function", "observation", "ipython"), "tool"),
}
_TURN_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "video_url", "video_path")
_TAGGED = re.compile(r"\s*<think>(.*)</think>\s*", re.DOTALL)


def read_turns(entries: list[Any], row: Fields, content: ContentReader, in_prompt: bool = False) -> list[RawTurn]:
    turns: list[RawTurn] = []
    for number, entry in enumerate(entries, 1):
        message = row.inner(entry, f"turn {number}")
        message.refuse_unsupported()
        turns += _turns_of(message, number, row, content)
        turn = with_reasoning(turns[-1], message)
        turn = _with_served_reasoning(turn, message) if message.names & set(ROLE_FIELDS) else turn
        turns[-1] = with_weight(turn, message, in_prompt)
        stray = (name for name, value in message.left.items() if name in _TURN_MEDIA or looks_like_media(value))
        message.refuse(stray, "media in an unknown field", "Give it as a content part, or in the row.")
        message.finish("turn.")
    return as_context(turns) if in_prompt else turns


def as_context(turns: list[RawTurn]) -> list[RawTurn]:
    return [replace(turn, weight=0.0) if turn.role == "assistant" else turn for turn in turns]


def with_reasoning(turn: RawTurn, holder: Fields, names: tuple[str, ...] = REASONING) -> RawTurn:
    if turn.role != "assistant" or not holder.has(*names):
        return turn
    reasoning = as_text(holder.take(*names), "the reasoning")
    if tagged := _TAGGED.fullmatch(reasoning):
        reasoning = tagged[1].strip("\n")
    if not reasoning.strip():
        return turn
    texts = [piece for piece in turn.pieces if isinstance(piece, str)]
    if turn.reasoning not in (None, reasoning) or any("</think>" in text for text in (reasoning, *texts)):
        raise RowError("ambiguous row", "an answer's reasoning is given twice, or beside a </think>. Give it once.")
    return replace(turn, reasoning=reasoning)


def _with_served_reasoning(turn: RawTurn, message: Fields) -> RawTurn:
    """vLLM and OpenRouter call it `reasoning`. Datasets also give that name to notes, so any other form goes first."""
    text = message.left.get("reasoning")
    has_block = any(isinstance(piece, str) and "</think>" in piece for piece in turn.pieces)
    if not isinstance(text, str) or text in NOTHING or has_block or turn.reasoning not in (None, text):
        return turn
    return with_reasoning(turn, message, ("reasoning",))


def _turns_of(message: Fields, number: int, row: Fields, content: ContentReader) -> Iterator[RawTurn]:
    what, name = f"the content of turn {number}", message.take(*ROLE_FIELDS)
    role = ROLES.get(called := str(name).strip().lower())
    if name is None and message.has("assistant", "gpt", *RESPONSES):  # a whole exchange
        message.refuse(("choices", "options"), "question in several fields", "Write it into the question's text.")
        if system := message.take("system"):
            yield RawTurn("system", content.read(system, what))
        if not is_empty(question := message.take("user", "human", "input", *PROMPTS)):
            yield RawTurn("user", content.read(question, what))
        yield RawTurn("assistant", content.read(message.take("assistant", "gpt", *RESPONSES), what, is_answer=True))
    elif role is None:
        raise RowError("unknown role", f"turn {number} has the role {show(name)}. Use system, user, assistant or tool.")
    elif called in _CALL_ROLES:
        turn = call_turn(message.take(*CONTENT_FIELDS), row, called)
        if not turn.calls:
            raise RowError("bad tool call", f"turn {number} holds no call. Give its `name` and `arguments` as JSON.")
        yield turn
    elif role == "assistant":
        yield _answer(message, row, content, what)
    elif role == "tool":
        yield result_turn(message, content, what)
    else:
        yield from _with_results(role, message.take(*CONTENT_FIELDS), row, content, what)


def _answer(message: Fields, row: Fields, content: ContentReader, what: str) -> RawTurn:
    """Its calls are in a field, or are Anthropic's last blocks."""
    said, column = message.take(*CONTENT_FIELDS), next(filter(message.has, CALLS), CALLS[0])
    turn = call_turn(message.take(*CALLS), row, column)
    if _is_block(next(iter(as_list(said)), None), "thinking"):
        thought, *said = as_list(said)
        turn = with_reasoning(turn, row.inner(thought, what))
    if blocks := [part for part in as_list(said) if _is_block(part, "tool_use")]:
        if turn.calls or as_list(said)[-len(blocks) :] != blocks:
            raise RowError("bad tool call", f"{what} goes on after a call. Put its calls last, and give them once.")
        turn = replace(call_turn(blocks, row, "content"), reasoning=turn.reasoning)
        said = as_list(said)[: -len(blocks)]
    return replace(turn, pieces=[] if turn.calls and is_empty(said) else content.read(said, what, is_answer=True))


def _with_results(role: Role, said: Any, row: Fields, content: ContentReader, what: str) -> Iterator[RawTurn]:
    """Anthropic puts results among the blocks of a user's turn."""
    if not any(_is_block(part, "tool_result") for part in as_list(said)):
        yield RawTurn(role, content.read(said, what))
        return
    for are_results, parts in groupby(as_list(said), lambda part: _is_block(part, "tool_result")):
        if are_results:
            yield from (_result_block(part, row, content, what) for part in parts)
        else:
            yield RawTurn(role, content.read(list(parts), what))


def _result_block(part: dict[str, Any], row: Fields, content: ContentReader, what: str) -> RawTurn:
    block = row.inner(part | {"type": None} | ({"content": ""} if part.get("content") is None else {}), what)
    turn = result_turn(block, content, what)
    block.finish("content.")
    return turn


def _is_block(part: Any, kind: str) -> bool:
    return isinstance(part, dict) and part.get("type") == kind
