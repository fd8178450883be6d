"""Tools for a chat template that would drop them: a prelude, after which it sees only plain turns.

The prelude does nothing to a conversation without tools. It gives the template texts or lists of parts, as it got them.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_PRELUDE = Path(__file__).with_name("tool_prelude.jinja").read_text("utf-8")
_LAST_LINE = _PRELUDE.splitlines(keepends=True)[-1]

type Render = Callable[..., str]  #: takes messages, and tools by keyword


def needed_prelude(render: Render) -> str:
    """What to put before the template. Empty if it writes definitions, calls and results itself."""
    if _writes_tools(render):
        return ""
    return _PRELUDE.replace("DEFAULT_SYSTEM", json.dumps(_default_system(render), ensure_ascii=False))


def prelude_in(template: str | None) -> str:
    start, last_line, _ = (template or "").partition(_LAST_LINE)
    return start + last_line if last_line else ""


def _turn(role: str, text: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}], **more}


def _writes_tools(render: Render) -> bool:
    schema = {"type": "object", "properties": {"a": {"type": "string", "description": "b"}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "description": "probed_definition", "parameters": schema}}
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": "probed_call"}}}
    turns = [_turn("user", "?"), _turn("assistant", "!", tool_calls=[call]), _turn("tool", "probed_result")]
    with suppress(Exception):  # a template's expressions can raise any type
        rendered = render(turns, tools=[tool])
        return all(f"probed_{each}" in rendered for each in ("definition", "call", "result"))
    return False


def _default_system(render: Render) -> str:
    """What the template writes in the place of a system turn's text if there is none."""
    with suppress(Exception):
        before, found, after = render([_turn("system", "probed_text"), _turn("user", "?")]).partition("probed_text")
        without = render([_turn("user", "?")])
        if found and without.startswith(before) and without.endswith(after):
            return without[len(before) : len(without) - len(after)]
    return ""
