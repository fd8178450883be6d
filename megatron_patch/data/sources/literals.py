"""Lists and objects that a table's cell holds as text: as JSON, or as Python prints them."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

from megatron_patch.data.sources.json_files import parse_row
from megatron_patch.data.sources.row import MAX_NESTING, RowError, row_too_deep

# The look of a cell that holds any list or object, a list of strings, or turns. Prose in brackets is none of these.
PACKED = re.compile(r"""\s*(\[\s*+([\[{('"]|b['"]|(None|null)\s*[,\]]|array\(|[-+\d.,e\s]*+\]\s*$)|\{\s*['"}])""")
STRINGS = re.compile(r"""\s*\[\s*['"].*['"]\s*\]\s*$""", re.DOTALL)
TURNS = re.compile(r"""\s*(\[\s*)?\{\s*['"](role|from|content)['"]\s*:.*\}\s*+\]?\s*$""", re.DOTALL)

_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""", re.DOTALL)
# With each string cut to one quote. Python would join the neighbouring strings of NumPy's ['a' 'b'] into one.
_OUTLINE = re.compile(r'(?:[][{}():,\s\de+-]|\.(?!\.)|None|True|False|[bu]?"(?!\s*[bu]?"))*+')
_MAX_OUTLINE = 200_000  #: characters; Python's syntax tree takes hundreds of bytes for each


def unpack(value: Any, column: str, look: re.Pattern[str] = PACKED) -> Any:
    """What a string of that look stands for. Any other value stays as it is."""
    if not isinstance(value, str) or not look.match(value):
        return value
    try:
        return parse_row(value)
    except RowError as error:
        if error.cause != "invalid JSON":
            raise RowError(error.cause, f"in `{column}`, {error.detail}") from None
    outline = _STRING.sub('"', value)
    if len(outline) > _MAX_OUTLINE:
        raise RowError("row too large", f"`{column}` is not JSON, and too long for a Python literal. Write it as JSON.")
    if _OUTLINE.fullmatch(outline):
        faults = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
        with suppress(*faults), warnings.catch_warnings(action="ignore"):
            return _as_in_json(ast.literal_eval(value.strip()), MAX_NESTING)
    raise RowError(
        "unreadable cell",
        f"`{column}` begins {value[:60]!r}, but is neither JSON nor a Python literal. "
        "It may be cut off, or be a NumPy array, which is printed without commas. Write it as JSON.",
    )


def _as_in_json(value: Any, levels: int) -> Any:
    if isinstance(value, set):
        raise TypeError("a set has no order")
    if not isinstance(value, dict | list | tuple):
        return value
    if not levels:
        raise row_too_deep()
    if isinstance(value, dict):
        return {str(key): _as_in_json(each, levels - 1) for key, each in value.items()}
    return [_as_in_json(each, levels - 1) for each in value]
