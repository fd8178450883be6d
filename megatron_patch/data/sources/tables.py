"""Entries that other entries refer to. They lie in a temporary file, since they may not fit in memory."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.fields import as_id
from megatron_patch.data.sources.json_files import rows_under
from megatron_patch.data.sources.json_text import parse_row, require_utf8
from megatron_patch.data.sources.row import MAX_ROW_SIZE, Row, RowError, row_too_large
from megatron_patch.errors import UserError

Outline = dict[str, Any]  #: a file's one object, with each list cut to its first element


def first_has(found: Outline, table: str, *names: str) -> bool:
    rows = found.get(table)
    return isinstance(rows, list) and bool(rows) and isinstance(rows[0], dict) and set(names) <= rows[0].keys()


def keyed(row: Row, key: str, exact: bool = True) -> tuple[str, dict[str, Any]]:
    """An entry's key and fields. Unless `exact`, numbers lose their spelling, which is several times faster."""
    assert isinstance(row.content, str)
    require_utf8(row.content)
    fields = parse_row(row.content) if exact else json.loads(row.content)
    value = as_id(fields.get(key)) if isinstance(fields, dict) else None
    if value is None:
        raise RowError("missing field", f"the entry has no `{key}`. Add it.")
    return value, fields


class Table:
    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        """From each entry's key and JSON text. Several may have one key."""
        self._database = sqlite3.connect("")
        try:
            self._database.execute("CREATE TABLE entries (key TEXT, text TEXT)")
            self._database.execute("CREATE TABLE taken (key TEXT PRIMARY KEY)")
            self._database.executemany("INSERT INTO entries VALUES (?, ?)", ((json.dumps(k), t) for k, t in entries))
            self._database.execute("CREATE INDEX by_key ON entries (key)")
        except BaseException:
            self.close()
            raise

    @classmethod
    def of_rows(cls, path: Path, rows: Iterable[Row], key: str) -> "Table":
        def entry(row: Row) -> tuple[str, str]:
            try:
                return keyed(row, key, exact=False)[0], str(row.content)
            except RowError as error:
                raise UserError(f"{path}, line {row.line}: {error}") from None

        return cls(map(entry, rows))

    @classmethod
    def under(cls, path: Path, table: str, key: str, unique: bool = True) -> "Table":
        made = cls.of_rows(path, rows_under(path, table), key)
        query = "SELECT key FROM entries GROUP BY key HAVING count(*) > 1"
        if unique and (twice := made._database.execute(query).fetchone()):
            made.close()
            raise UserError(
                f"{path}: two entries of `{table}` have the {key} {json.loads(twice[0])}, "
                "so rows that refer to it are ambiguous. Give each its own."
            )
        return made

    def take(self, key: str) -> dict[str, Any] | None:
        texts = self._texts(key)
        return parse_row(texts[0]) if texts else None

    def take_all(self, key: str) -> list[dict[str, Any]]:
        return list(map(json.loads, self._texts(key)))

    def unused(self) -> Iterator[str]:
        """The keys that were never taken, in the order of their first entries."""
        query = "SELECT key FROM entries WHERE key NOT IN taken GROUP BY key ORDER BY min(rowid)"
        return (json.loads(key) for (key,) in self._database.execute(query))

    def close(self) -> None:
        self._database.close()

    def _texts(self, key: str) -> list[str]:
        stored = (json.dumps(key),)
        self._database.execute("INSERT OR IGNORE INTO taken VALUES (?)", stored)
        texts, size = [], 0
        for (text,) in self._database.execute("SELECT text FROM entries WHERE key = ? ORDER BY rowid", stored):
            texts.append(text)
            if (size := size + len(text)) > MAX_ROW_SIZE:
                raise row_too_large()
        return texts
