"""The tool calls in what a model wrote: as JSON, or in Qwen3.5's <function=...> form."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from megatron_patch.data.record import Call

type ToolCall = dict[str, Any]  #: as in a message: {"type": "function", "function": {"name": ..., "arguments": {...}}}

_OPENING = re.compile(r"<tool_call>\s*")
_CLOSING = re.compile(r"\s*</tool_call>")
_FUNCTION, _END_OF_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*"), "</function>"
_NEXT = "<parameter=|</function>"  # no value runs past these, or one that is left open would swallow the next
_PARAMETER = re.compile(rf"<parameter=([^>\n]*)>\n?((?:(?!{_NEXT}).)*?)\n?</parameter>\s*(?={_NEXT})", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them
_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean", "bool"},
    int: {"integer", "int", "number", "float"},
    float: {"number", "float"},
    list: {"array", "list"},
    dict: {"object", "dict"},
}
_DECODER = json.JSONDecoder(parse_constant=int)  # which refuses NaN and Infinity


def split_calls(text: str, tools: Sequence[str]) -> tuple[str, list[ToolCall]]:
    """The text without its calls, and those. One that is malformed stays text. `tools` are a record's."""
    schemas = {each.get("name"): each.get("parameters") for each in (json.loads(tool)["function"] for tool in tools)}
    rest, calls, done = [], [], 0
    for opening in _OPENING.finditer(text):
        with suppress(ValueError, RecursionError):
            if opening.start() >= done:
                name, arguments, end = _read_call(text, opening.end(), schemas)
                if closing := _CLOSING.match(text, end):
                    rest.append(text[done : opening.start()].strip())
                    calls.append(_tool_call(name, arguments))
                    done = closing.end()
    return "\n".join(filter(None, [*rest, text[done:].strip()])) if calls else text, calls


def tool_calls(calls: Iterable[Call]) -> list[ToolCall]:
    return [_tool_call(call.name, json.loads(call.arguments)) for call in calls]


def with_calls(text: str, calls: Iterable[ToolCall]) -> str:
    """For scoring and showing: each call on a line, in one spelling."""
    written = (
        f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False, sort_keys=True)})"
        for each in (call["function"] for call in calls)
    )
    return "\n".join(filter(None, [text, *written]))


def _tool_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _read_call(text: str, start: int, schemas: dict[str, Any]) -> tuple[str, dict[str, Any], int]:
    """Its name, its arguments and its end. Raises ValueError."""
    if function := _FUNCTION.match(text, start):
        properties, arguments, end = _member(schemas.get(function[1]), "properties"), {}, function.end()
        while parameter := _PARAMETER.match(text, end):
            arguments[parameter[1]], end = _typed(parameter[2], _member(properties, parameter[1])), parameter.end()
        if text.startswith(_END_OF_FUNCTION, end):
            return function[1], arguments, end + len(_END_OF_FUNCTION)
    else:
        call, end = _DECODER.raw_decode(text, start)
        if isinstance(name := _member(call, "name"), str) and call.keys() <= {"name", "arguments"}:
            given = call.get("arguments", {})
            if isinstance(given := _DECODER.decode(given) if isinstance(given, str) else given, dict):
                return name, given, end
    raise ValueError("no call")


def _typed(text: str, schema: Any) -> Any:
    """A value that is not of its parameter's type stays text."""
    with suppress(ValueError):
        value, types = _DECODER.decode(_PYTHON_WORDS.get(text.strip(), text)), _types(schema)
        if (known := _TYPE_NAMES.get(type(value))) and (known & types or not types):
            return value
    return text


def _types(schema: Any) -> set[str]:
    """Empty if it does not say."""
    types = {str(name).lower() for name in _list(schema, "type") or [_member(schema, "type")] if name}
    options = [_types(each) for key in ("anyOf", "oneOf") for each in _list(schema, key)]
    listed = (_TYPE_NAMES.get(type(each), {"string"}) for each in _list(schema, "enum"))
    return types.union(*options, *listed) if all(options) else set()


def _list(schema: Any, key: str) -> list[Any]:
    return found if isinstance(found := _member(schema, key), list) else []


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
