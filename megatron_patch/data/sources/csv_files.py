"""Rows of a CSV or TSV file, as people and spreadsheets write them. Every cell is text.

pyarrow's reader would not do: it cannot tell the line of a row, it lets a stray quote swallow the rows after it, and
one long row or one byte that is not UTF-8 costs it the whole file.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Set
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from megatron_patch.data.sources.dialects import is_row
from megatron_patch.data.sources.draft import looks_like_media
from megatron_patch.data.sources.fields import show
from megatron_patch.data.sources.json_files import bounded_lines, open_text, require_utf8, unique_keys
from megatron_patch.data.sources.row import MAX_ROW_SIZE, MAX_ROW_VALUES, Row, RowError, row_too_large
from megatron_patch.errors import UserError

_HEAD_LINES = 100  # among which the header is looked for
_SENTENCE = re.compile(r".* .*[.?!]")
_RULE = re.compile(r"\s*|[\s:]*-{3}[-\s:]*")  # an empty row, or the dashes under a typed header
_TOTALS = re.compile(r"\s*(grand |sub)?(totals?|sum):?(\s[-\d\s.,%$€£]*)?", re.IGNORECASE)
_QUOTING = "Put a cell that holds a separator, quote mark or line break in quotes, and double its own quote marks."


class _Header(NamedTuple):
    line: int
    text: str
    separator: str
    names: list[str]  #: without the empty ones at the end
    width: int  #: with them


def csv_rows(path: Path, named: Set[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_SIZE))
    if (header := _find_header(path, named)) is None:
        return
    with open_text(path) as (text, progress):
        lines = islice(enumerate(bounded_lines(text), 1), header.line, None)
        for number, line in lines:
            taken = [line.lstrip("\ufeff")]  # files joined with `cat` keep their byte-order marks
            try:
                cells = _cells(taken, lines, header)
                if sorted(names := _names(cells)) == sorted(header.names):  # and their headers
                    header = header._replace(names=names)
                elif not _RULE.fullmatch(" ".join(cells)):
                    yield Row(_fields(cells, header), sum(map(len, taken)), progress(), number)
            except RowError as error:
                lost = len(taken) if _are_whole_rows(taken, header) else 1
                yield from (Row(error, 0, progress(), number + index) for index in range(lost))
            except csv.Error:  # there is no telling where the next row starts
                raise UserError(f"{path}, line {number}: a quote opens and is not rightly closed. {_QUOTING}") from None


def _names(cells: list[str]) -> list[str]:
    names = [cell.removeprefix("" if index else "#").strip().lower() for index, cell in enumerate(cells)]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(path: Path, named: Set[str]) -> _Header | None:
    """The first line that names known columns, or else that is as wide as most. A title may hold a known word too."""
    with open_text(path) as (text, _):
        head = [line[: 2**16].lstrip("\ufeff") for line in islice(bounded_lines(text), _HEAD_LINES)]
    stated = re.match('"?sep=(.)', "".join(head[:1]), re.IGNORECASE)
    candidates = [
        _Header(number, line, separator, _names(cells), len(cells))
        for number, line in enumerate(head, 1)
        for separator in (stated[1] if stated else "\t,;|" if ".tsv" in path.name.lower() else ",\t;|")
        if any(_names(cells := next(csv.reader([line], delimiter=separator, skipinitialspace=True))))
        and not (stated and number == 1)
    ]
    if not candidates:
        return None
    shapes = Counter((each.separator, each.width) for each in candidates if each.width > 1)

    def rank(each: _Header) -> tuple[int, ...]:
        is_known = not _holds_data(each) and _is_known(each, named)
        is_table = sum(map(bool, each.names)) > 1
        fit = min(sum(map(str.isidentifier, each.names)), 2) if is_known else shapes[each.separator, each.width]
        return is_known, not each.text.startswith("#"), is_table, fit, -each.line

    header = max(candidates, key=rank)
    others = {each.line: each for each in candidates if each.separator == header.separator and each.text[0] != "#"}
    above = others.get(header.line - 1)
    try:
        require_utf8(header.text)
        if _holds_data(header) and not _is_known(header, named):
            raise RowError("no header", f"{show(header.text)} is a row. Name the columns in a line above it.")
        if above and sum(map(bool, above.names)) >= len(header.names):
            raise RowError("unclear header", "the line above may be a row or a title. Remove it, or move it below.")
    except RowError as error:
        raise UserError(f"{path}, line {header.line}: {error}") from None
    narrowest = min((each.width for each in others.values() if each.line > header.line), default=0)
    return header._replace(width=max(header.width, narrowest))  # some exports end only their rows with a separator


def _is_known(header: _Header, named: Set[str]) -> bool:
    return not named.isdisjoint(header.names) or is_row(dict.fromkeys(header.names, "text"))


def _holds_data(header: _Header) -> bool:
    return any(looks_like_media(name) or name.isdigit() or _SENTENCE.fullmatch(name[-99:]) for name in header.names)


def _cells(taken: list[str], lines: Iterator[tuple[int, str]], header: _Header) -> list[str]:
    """Of the row that starts with the line in `taken`, to which its other lines are added."""
    first, separator = taken[0], header.separator
    if len(first) > MAX_ROW_SIZE or first.count(separator) > MAX_ROW_VALUES:
        raise row_too_large()

    def row_lines() -> Iterator[str]:
        yield first
        size = len(first)
        for _, line in lines:
            taken.append(line)
            if (size := size + len(line)) > MAX_ROW_SIZE:
                return
            yield line

    is_spaced = header.text.count(f"{separator} ") >= max(len(header.names) - 1, 1)
    bare = first.removesuffix("\n").split(separator)
    try:
        cells = next(csv.reader(row_lines(), delimiter=separator, skipinitialspace=is_spaced, strict=True), [])
    except csv.Error:
        if len(taken) > 1:
            raise
        if separator == "\t":  # many writers of TSV quote nothing
            return bare
        raise RowError("stray quote", f"a quote mark does not enclose its whole cell. {_QUOTING}") from None
    if _are_whole_rows(taken, header):
        raise RowError("stray quote", f"{len(taken)} lines in quotes may be one row or several. {_QUOTING}")
    if separator == "\t" and '"' not in header.text and any(re.fullmatch('"[^",]+"', cell) for cell in bare):
        raise RowError("stray quote", 'quote marks may be part of a cell. Write """text""" if so, or remove them.')
    return [cell.rstrip(" ") for cell in cells] if is_spaced and f" {separator}" in header.text else cells


def _are_whole_rows(lines: list[str], header: _Header) -> bool:
    """Two stray quotes make a valid cell of the rows between them. Prose has spaces after its commas, unlike rows."""
    prose = f"{header.separator} "
    return min(len(lines), header.width) > 1 and all(
        line.count(header.separator) == header.width - 1
        and not line[0].isspace()
        and (prose in header.text or prose not in line or header.separator == "\t")
        for line in filter(str.strip, lines)
    )


def _fields(cells: list[str], header: _Header) -> dict[str, str]:
    require_utf8(text := " ".join(cells))
    count = len(header.names)
    if len(cells) not in (count, header.width) or "".join(cells[count:]).strip():
        raise RowError("wrong number of cells", f"the row has {len(cells)}, and the header names {count}. {_QUOTING}")
    if _TOTALS.fullmatch(text):
        raise RowError("totals row", f"{show(text)} seems to sum up the table. Remove it.")
    return unique_keys([(name or f"column {index + 1}", cells[index]) for index, name in enumerate(header.names)])
