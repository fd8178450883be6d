"""The ways a JSON file holds rows: one a line, in a list, one after another, or in a list under a key."""

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, Literal, TextIO

from megatron_patch.data.sources.json_text import JsonStream, open_text
from megatron_patch.data.sources.row import MAX_ROW_SIZE, Row, row_too_large
from megatron_patch.errors import UserError

_MAX_OUTLINE_KEYS = 10_000


def layout(path: Path) -> Literal["lines", "list", "objects"]:
    """Judged by content, since JSON Lines are often named .json and lists .jsonl."""
    with open_text(path) as (text, _):
        lines = (line.strip() for line in iter(lambda: text.readline(MAX_ROW_SIZE // 4), ""))
        filled = filter(None, lines)
        first = next(filled, "")
        if first.startswith("["):
            return "list"
        if {".jsonl", ".ndjson"} & set(path.suffixes) and first != "{" and not first.startswith("\udcff"):
            return "lines"
        return "lines" if first.endswith("}") and next(filled, "").startswith("{") else "objects"


def line_rows(path: Path) -> Generator[Row]:
    with open_text(path) as (text, progress):
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), 1):
            if len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
                _skip_line(text)
                yield Row(row_too_large(), 0, progress(), number)
            elif content := line.lstrip("\ufeff").rstrip():  # files joined with `cat` keep their byte-order marks
                yield Row(content, len(content), progress(), number)


def _skip_line(text: TextIO) -> None:
    while (piece := text.readline(2**20)) and not piece.endswith("\n"):
        pass


def _next_row(stream: JsonStream, progress: Callable[[], float]) -> Row:
    stream.peek()
    line = stream.line
    _, text = stream.value()
    return Row(text, len(text), progress(), line)


def streamed_rows(path: Path) -> Generator[Row]:
    """The elements of a list, or objects that follow one another over any number of lines."""
    with open_text(path) as (text, progress):
        stream = JsonStream(path, text)
        while opening := stream.peek():
            if opening == "[":
                for _ in stream.elements():
                    yield _next_row(stream, progress)
            else:
                yield _next_row(stream, progress)


def outline(path: Path) -> dict[str, Any] | None:
    """The one object that a file holds, with each list cut to its first element; None if it holds more or less."""
    with open_text(path) as (text, _):
        stream = JsonStream(path, text)
        if stream.peek() != "{":
            return None
        found = {}
        for key in stream.keys():  # noqa: SIM118
            if key in found:
                raise UserError(f"{path}, line {stream.line}: `{key}` is given twice. Keep one.")
            found[key] = stream.skip()
            if len(found) > _MAX_OUTLINE_KEYS:
                raise UserError(f"{path} is one object with thousands of keys. Write its rows as a list.")
        return None if stream.peek() else found


def rows_under(path: Path, wanted: str) -> Iterator[Row]:
    """The elements of the list under one key of the file's object."""
    with open_text(path) as (text, progress):
        stream = JsonStream(path, text)
        for key in stream.keys():  # noqa: SIM118
            if key == wanted:
                for _ in stream.elements():
                    yield _next_row(stream, progress)
                return
            stream.skip()
