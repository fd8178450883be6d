"""Tool definitions, calls and results, as OpenAI, TRL, ms-swift, LLaMA-Factory and Anthropic write them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import groupby
from typing import Any

from megatron_patch.data.record import Box, Call, Part, Point, Slot
from megatron_patch.data.sources.dialects.content import ContentReader, is_structured
from megatron_patch.data.sources.dialects.padding import as_in_table, unpadded
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.fields import (
    CONTENT_FIELDS,
    NOTHING,
    Fields,
    as_entries,
    as_id,
    as_json,
    as_list,
    is_empty,
    show,
)
from megatron_patch.data.sources.json_files import parse_row
from megatron_patch.data.sources.literals import unpack
from megatron_patch.data.sources.placement import IMAGE, VIDEO, RawTurn
from megatron_patch.data.sources.row import RowError, Struct

TOOLS = ("tools", "functions")
CALLS = ("tool_calls", "function_call")
_SCHEMAS = ("parameters", "input_schema", "inputSchema")
_ARGUMENTS = ("arguments", "parameters", "input", "args")
_IDS = ("id", "call_id", "tool_call_id", "tool_use_id")
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)


def take_tools(row: Fields) -> tuple[str, ...]:
    return tuple(_json_text(tool, "a tool") for tool in _definitions(row.take(*TOOLS)))


def _definitions(given: Any) -> list[dict[str, Any]]:
    return [_definition(entry) for entry in _objects(as_in_table(given, given), "tools")]


def refuse_written_tools(first: RawTurn) -> None:
    """Hermes' rows have their `tools` in the system turn too, where the template would add them again."""
    if first.role == "system" and any("</tools>" in piece for piece in first.pieces if isinstance(piece, str)):
        raise RowError("bad tools", "the system turn lists <tools>, and the row has `tools` as well. Keep one.")


def _objects(given: Any, column: str) -> list[Any]:
    """One or a list. The whole, or each, may be JSON text."""
    if given in NOTHING:
        return []
    whole = _parsed(unpack(given, column), f"`{column}`")
    return [_parsed(entry, f"an entry of `{column}`") for entry in as_list(as_entries(whole))]


def _definition(entry: Any) -> dict[str, Any]:
    tool = unpadded(entry) if isinstance(entry, dict) else {}
    is_wrapped = "function" in tool
    bare = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
    function = _parsed(tool["function"], "a tool") if is_wrapped else bare
    if not isinstance(function, dict) or not _is_name(function.get("name")):
        raise RowError("bad tools", f"the tool {show(entry)} has no name. Give each its `name` and `parameters`.")
    if tool.get("type") not in (None, "function", "custom"):
        remedy = "Write it as a function, with its `description` and `parameters`."
        raise RowError("bad tools", f"the tool {show(function['name'])} has the type {show(tool['type'])}. {remedy}")
    named = {"parameters" if key in _SCHEMAS else key: value for key, value in function.items()}
    if named.get("parameters"):
        named["parameters"] = _parsed(named["parameters"], "a tool's `parameters`")
    return (tool if is_wrapped and "type" in tool else {}) | {"type": "function", "function": named}


def call_turn(given: Any, row: Fields, column: str) -> RawTurn:
    """An assistant's turn of nothing but calls. LLaMA-Factory may put a <think> block before them."""
    thought = _THOUGHT.match(given) if isinstance(given, str) else None
    tools = row.peek(*TOOLS)
    entries = _objects(given[thought.end() :] if thought else as_in_table(given, tools), column)
    read = [_call(row.inner(entry, "a call"), row, tools) for entry in entries if not _is_padding(entry)]
    calls, ids = tuple(call for call, _ in read), tuple(call_id for _, call_id in read)
    return RawTurn("assistant", [thought[0]] if thought else [], calls=calls, ids=ids)


def _call(entry: Fields, row: Fields, tools: Any) -> tuple[Call, str | None]:
    call_id = as_id(entry.take_first(*_IDS))
    function = row.inner(_parsed(entry.take("function"), "a call"), "a call") if entry.has("function") else entry
    name = function.take("name")
    if not _is_name(name):
        raise RowError("bad tool call", f"a call's name is {show(name)}. Give each call its `name` and `arguments`.")
    arguments = _parsed(function.take(*_ARGUMENTS) if function.has(*_ARGUMENTS) else None, f"`arguments` of {name}")
    for bookkeeping in ("type", "index"):
        entry.take(bookkeeping)
    if arguments is None and function.left and {} not in map(function.given.get, _ARGUMENTS):
        remedy = "Put its arguments in `arguments`."
        raise RowError("bad tool call", f"the call of {name} has `{next(iter(function.left))}`. {remedy}")
    if not isinstance(arguments, dict | None):
        raise RowError("bad tool call", f"the arguments of {name} are {show(arguments)}. Give an object.")
    if isinstance(arguments, Struct):
        functions = (tool["function"] for tool in _definitions(tools))
        arguments = unpadded(arguments, next((f.get("parameters") for f in functions if f["name"] == name), None))
    row.unused.update(f"call.{field}" for field in entry.left | function.left)
    return Call(name, _json_text(arguments or {}, f"the call of {name}")), call_id


def result_turn(holder: Fields, content: ContentReader, what: str) -> RawTurn:
    """`holder` is a tool's message, or one of Anthropic's blocks."""
    result = holder.take(*CONTENT_FIELDS)
    if result is None:  # a search may have found nothing
        result = next((holder.given[name] for name in CONTENT_FIELDS if holder.given.get(name) in ([], {})), None)
    if _is_data(result, holder):
        result = as_json(unpadded(result))
    if isinstance(result, str) and result.lstrip().startswith("<tool_response>"):
        raise RowError("bad tool result", f"{what} has <tool_response> tags, which the template adds. Remove them.")
    called = as_id(holder.take_first(*_IDS[::-1])), as_id(holder.take("name"))
    return RawTurn("tool", content.read(result, what), ids=called)


def _is_data(result: Any, holder: Fields) -> bool:
    """And so written as JSON, unlike text or content parts."""
    if isinstance(result, dict):
        return "type" not in result or is_structured(result, holder)
    if isinstance(result, list):
        return all(isinstance(entry, str) for entry in result) or is_structured(result, holder)
    return isinstance(result, bool)


def in_order_of_calls(draft: Draft, turns: Sequence[RawTurn]) -> Draft:
    """`turns` are those that the draft was made from. Its media were paired with their markers in the file's order."""
    order = list(_order_of_calls(turns))
    if order == sorted(order):
        return draft

    def media_order(slot: Slot) -> list[int]:
        holders = [index for index, turn in enumerate(draft.turns) for part in turn.parts if part == slot]
        return sorted(range(len(holders)), key=lambda number: order.index(holders[number]))

    images, videos = media_order(IMAGE), media_order(VIDEO)

    def renumbered(part: Part) -> Part:
        if isinstance(part, Box | Point) and part.image in images:
            return replace(part, image=images.index(part.image))
        return part

    return replace(
        draft,
        turns=tuple(replace(draft.turns[at], parts=tuple(map(renumbered, draft.turns[at].parts))) for at in order),
        images=tuple(draft.images[number] for number in images),
        videos=tuple(draft.videos[number] for number in videos),
    )


def _order_of_calls(turns: Sequence[RawTurn]) -> Iterator[int]:
    for role, group in groupby(range(len(turns)), lambda index: turns[index].role):
        run = list(group)
        if role == "tool":
            if not run[0] or turns[run[0] - 1].role != "assistant":
                raise RowError("bad tool result", "a result follows no assistant's turn. Put its call before it.")
            places = _places_of_calls(turns[run[0] - 1], [turns[index] for index in run])
            run = [index for _, index in sorted(zip(places, run, strict=True))]
        yield from run


def _places_of_calls(answer: RawTurn, results: list[RawTurn]) -> Sequence[int]:
    """For each result, by ids or else by names, if those tell the calls apart."""
    ids, names = zip(*(result.ids for result in results), strict=True)
    for calls, wanted in ((answer.ids, ids), (tuple(call.name for call in answer.calls), names)):
        if None not in calls and len(set(calls)) == len(calls) and set(wanted) <= set(calls):
            return list(map(calls.index, wanted))
    return range(len(results))


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_padding(entry: Any) -> bool:
    return isinstance(entry, dict) and all(map(is_empty, entry.values()))


def _parsed(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return parse_row(value, "Write it as JSON.", keeps_constants=True) if value.strip() else None
    except RowError as error:
        raise RowError(error.cause, f"in {what}, {error.detail}") from None


def _json_text(value: Any, what: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_float)
    except (TypeError, ValueError):
        raise RowError("invalid JSON", f"{what} holds NaN, an infinity or bytes. Write that as a string.") from None


def _as_float(value: Any) -> float:
    if not isinstance(value, Decimal):
        raise TypeError
    return float(value)
