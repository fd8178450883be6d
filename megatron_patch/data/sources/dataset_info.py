"""LLaMA-Factory's dataset_info.json, which says what the columns of the files beside it are called.

It counts for a dataset with `ranking`. Of any other, only the columns count that would be passed over as unused.
"""

from collections.abc import Mapping, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.row import Source
from megatron_patch.errors import UserError
from megatron_patch.files import read_json

_NAME = "dataset_info.json"
_LEVELS = 3  #: of folders above a file
_ALWAYS = {"tools": "tools", "kto_tag": "kto_tag"}
#: By its key in `columns`, the field that our dialects read.
_FIELDS = {
    **{name: name for name in ("chosen", "rejected", "history", "system", "images", "videos", "audios")},
    **{"prompt": "instruction", "query": "input", "messages": "conversations", **_ALWAYS},
}


class DatasetInfos:
    def __init__(self) -> None:
        self._entries: dict[Path, list[dict[str, Any]]] = {}  # by folder

    def followed(self, source: Source, named: Set[str]) -> Source:
        """The columns that the user has `named` keep their names."""
        file = source.path.absolute()
        for folder in file.parents[:_LEVELS]:
            own = [entry for entry in self._in(folder) if folder / entry["file_name"] in (file, file.parent)]
            readings = [_renamed(entry, named) for entry in [each for each in own if each.get("ranking")] or own]
            if any(reading != readings[0] for reading in readings):
                raise UserError(f"{folder / _NAME} lists {file.name} twice, with different `columns`. Keep one entry.")
            if any(readings):
                return replace(source, renamed=readings[0], companions=(*source.companions, folder / _NAME))
        return source

    def _in(self, folder: Path) -> list[dict[str, Any]]:
        if folder not in self._entries:
            path = folder / _NAME
            is_listing = path.is_file() and b'"columns"' in path.read_bytes()  # `datasets` has a file of this name too
            entries = (entry for entry in (read_json(path).values() if is_listing else ()) if isinstance(entry, dict))
            self._entries[folder] = [entry for entry in entries if isinstance(entry.get("file_name"), str)]
        return self._entries[folder]


def _renamed(entry: dict[str, Any], named: Set[str]) -> dict[str, str]:
    fields, columns = _FIELDS if entry.get("ranking") else _ALWAYS, entry.get("columns")
    given = columns.items() if isinstance(columns, dict) else ()
    pairs = ((str(column).strip().lower(), fields[key]) for key, column in given if column and key in fields)
    return {column: field for column, field in pairs if column != field and column not in named}


def with_renamed(row: Any, renamed: Mapping[str, str]) -> Any:
    """A column that only happens to have one of the new names is set aside, to be reported as unused."""
    if not renamed or not isinstance(row, dict):
        return row
    names = {field: f"own {field}" for field in renamed.values()} | dict(renamed)
    return {names.get(name.strip().lower(), name): value for name, value in row.items()}
