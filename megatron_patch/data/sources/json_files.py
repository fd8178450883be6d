"""JSON files of any length, whose rows stand one a line, in a list, one after another, or in a list under a key."""

import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TextIO

from megatron_patch.data.sources.row import (
    LOSS_FIELDS,
    MAX_NESTING,
    MAX_ROW_SIZE,
    MAX_ROW_VALUES,
    Row,
    RowError,
    row_too_deep,
    row_too_large,
)
from megatron_patch.errors import UserError

_BLOCK = 2**16
_LONGEST_TOKEN = 64  # a value or a fault this close to the end of the buffer may only be cut off
_SPACE = re.compile(r"[ \t\r\n]*")
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_MAX_OUTLINE_KEYS = 10_000
_STRICT = "JSON allows no title, comment or trailing comma."


class _WrittenNumber(float):
    """Prints as the file spells it, so that the answer 2.50 does not become 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise RowError("ambiguous row", f"`{key}` is given twice with different values. Keep one.")
        fields[key] = value
    return fields


_ROW_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=_WrittenNumber)
_PLAIN_DECODER = json.JSONDecoder()


def require_utf8(text: str) -> None:
    if _NOT_UTF8.search(text):
        raise RowError("not UTF-8", "the text holds bytes of another encoding. Save the file as UTF-8.")


def _is_oversized(text: str) -> bool:
    return len(text) > MAX_ROW_VALUES and (len(text) > MAX_ROW_SIZE or sum(map(text.count, ",[{")) > MAX_ROW_VALUES)


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for v in level for child in (v.values() if isinstance(v, dict) else v))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise row_too_deep()


def _without_constants(value: Any) -> Any:
    """Python and pandas write NaN for a missing value. A weight or a margin must not vanish that way."""
    if isinstance(value, dict):
        kept = (*LOSS_FIELDS, "margin")
        return {key: each if key.lower() in kept else _without_constants(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_constants, value))
    return None if type(value) is float and not math.isfinite(value) else value


def parse_row(
    text: str, remedy: str = f"Each line must be one whole JSON object. {_STRICT}", keeps_constants: bool = False
) -> Any:
    """The constants are NaN and Infinity."""
    if _is_oversized(text):
        raise row_too_large()
    require_utf8(text)
    try:
        value = _ROW_DECODER.decode(text)
    except RecursionError:
        raise row_too_deep() from None
    except json.JSONDecodeError as error:
        raise RowError("invalid JSON", f"{error.msg} (column {error.colno}). {remedy}") from None
    except ValueError:
        raise RowError("invalid JSON", "a number has thousands of digits. Put it in quotes.") from None
    if isinstance(value, dict | list):
        _require_shallow(value)
    return _without_constants(value) if not keeps_constants and ("NaN" in text or "Infinity" in text) else value


class _Paced(io.BufferedReader):
    """Hands out little at first, so that the place in the file is a fair measure of even a few rows."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, 128 + self.tell() // 64))

    read1 = read


@contextmanager
def open_text(path: Path) -> Iterator[tuple[TextIO, Callable[[], float]]]:
    """Yields the text and a function for the share read. Undecodable bytes are kept, to fault only their row."""
    try:
        with _Paced(io.FileIO(path)) as file:
            size = max(path.stat().st_size, 1)
            data = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
            with io.TextIOWrapper(data, encoding="utf-8-sig", errors="surrogateescape") as text:
                yield text, lambda: file.tell() / size
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that the file is whole and readable.") from None


class JsonStream:
    """A place in a JSON file, from which values are read one at a time by the standard library's parser.

    ijson would not do: its errors have no line number, it refuses the NaN that pandas writes, one byte that is not
    UTF-8 costs it the whole file and not one row, and it builds a value before its size can be judged.
    """

    def __init__(self, path: Path, text: TextIO) -> None:
        self._path, self._text = path, text
        self._buffer, self._at, self._ended, self._block = "", 0, False, 256
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._buffer) or self._ended:
                return self._buffer[self._at : self._at + 1]
            self._read_more()

    def value(self) -> tuple[Any, str]:
        """The next value, and its text."""
        self.peek()
        while True:
            settled = len(self._buffer) - _LONGEST_TOKEN
            try:
                value, end = _PLAIN_DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._refusal(row_too_deep()) from None
            except json.JSONDecodeError as error:
                if self._ended or (error.pos < settled and not error.msg.startswith("Unterminated string")):
                    self._advance(error.pos)
                    raise self.syntax_error(error.msg.removesuffix(" at")) from None
            except ValueError:
                raise self.syntax_error("A number has thousands of digits") from None
            else:
                if self._ended or end < settled:
                    text = self._buffer[self._at : end]
                    self._advance(end)
                    return value, text
            if _is_oversized(self._buffer[self._at :]):
                raise self._refusal(row_too_large())
            self._read_more()

    def elements(self) -> Iterator[None]:
        """Stops before each element of the list that comes next. The caller reads the element."""
        return self._sequence("[", "]")

    def keys(self) -> Iterator[str]:
        """Yields each key of the object that comes next. The caller reads the key's value."""
        for _ in self._sequence("{", "}"):
            if self.peek() != '"':
                raise self.syntax_error("Expecting a name in double quotes")
            key, _text = self.value()
            self._expect(":")
            yield key

    def skip(self) -> Any:
        """Passes over a value of any length. Returns it, with a list cut to its first element."""
        if self.peek() != "[":
            return self.value()[0]
        first: list[Any] = []
        for _ in self.elements():
            value, _text = self.value()
            first = first or [value]
        return first

    def syntax_error(self, problem: str) -> UserError:
        nearby = self._buffer[self._at : self._at + 30]
        try:
            require_utf8(nearby)
        except RowError as error:
            return self._refusal(error)
        place = f"at {nearby!r}" if nearby else "at the end of the file, which may be cut off"
        return self._refusal(RowError("invalid JSON", f"{problem} {place}. Correct the file. {_STRICT}"))

    def _refusal(self, error: RowError) -> UserError:
        return UserError(f"{self._path}, line {self.line}: {error}")

    def _sequence(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._expect(",")
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self.syntax_error(f"Expecting {character!r}")
        self._at += 1

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> None:
        rest = self._buffer[self._at :]
        # A long value is parsed again after each read, so reads grow; but not so fast as to leap over the limits.
        self._block = min(self._block + 32, _BLOCK)  # small at first, as in _Paced
        block = self._text.read(min(max(self._block, len(rest)), 64 * _BLOCK))
        self._buffer, self._at, self._ended = rest + block, 0, not block


def layout(path: Path) -> Literal["lines", "list", "objects"]:
    """Judged by content, since JSON Lines are often named .json and lists .jsonl."""
    with open_text(path) as (text, _):
        lines = (line.strip() for line in iter(lambda: text.readline(MAX_ROW_SIZE // 4), ""))
        filled = filter(None, lines)
        first = next(filled, "")
        if first.startswith("["):
            return "list"
        if {".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)) and first != "{":
            return "lines"
        return "lines" if first.endswith("}") and next(filled, "").startswith("{") else "objects"


def line_rows(path: Path) -> Generator[Row]:
    with open_text(path) as (text, progress):
        for number, line in enumerate(bounded_lines(text), 1):
            if len(line) > MAX_ROW_SIZE and not line.endswith("\n"):
                yield Row(row_too_large(), 0, progress(), number)
            elif content := line.lstrip("\ufeff").rstrip():  # files joined with `cat` keep their byte-order marks
                yield Row(content, len(content), progress(), number)


def bounded_lines(text: TextIO) -> Iterator[str]:
    """A line that is too long for a row is cut just past the limit."""
    while piece := (line := text.readline(MAX_ROW_SIZE + 1)):
        while piece and not piece.endswith("\n"):
            piece = text.readline(2**20)
        yield line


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
