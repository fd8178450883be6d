"""LLaMA-Factory's dataset_info.json, which says what the columns of the files beside it are called.

It counts for a dataset of pairs, of KTO labels or with tools. Others are read by their own columns' names, as stored
runs read them. Its `tags` are not followed: the usual ones are known, and a turn with any other is rejected.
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
#: By its key in `columns`, the field that our dialects read.
_FIELDS = {
    **{name: name for name in ("chosen", "rejected", "history", "system", "tools", "kto_tag")},
    **{name: name for name in ("images", "videos", "audios")},
    **{"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"},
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
    columns = entry.get("columns")
    if not isinstance(columns, dict) or not (entry.get("ranking") or columns.get("tools") or columns.get("kto_tag")):
        return {}
    pairs = ((str(columns[key]).strip().lower(), field) for key, field in _FIELDS.items() if columns.get(key))
    return {column: field for column, field in pairs if column != field and column not in named}


def with_renamed(row: Any, renamed: Mapping[str, str]) -> Any:
    """A column that only happens to have one of the new names is set aside, to be reported as unused."""
    if not renamed or not isinstance(row, dict):
        return row
    names = {field: f"own {field}" for field in renamed.values()} | dict(renamed)
    return {names.get(name.strip().lower(), name): value for name, value in row.items()}
