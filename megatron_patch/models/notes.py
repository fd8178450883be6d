"""What a conversion says about its source."""

from pathlib import Path

from megatron_patch.checkpoint.descriptions import left_out
from megatron_patch.checkpoint.huggingface import fetch, is_adapter
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.base import OWN_BASE


def conversion_notes(path: str, source: ModelSource) -> list[str]:
    """Which checkpoint of a run `path` stood for, and which of the user's files the result does not hold."""
    named, location, notes = fetch(path, weights=False), source.location, []
    if location.manifest and location.folder != named:
        notes.append(f"note: {path} stands for its checkpoint {location.folder}.")
    folders = [location.files if location.manifest else named]
    if is_adapter(named) and source.adapter and (base := Path(str(source.adapter.base))) != named.resolve():
        folders += [base] if (base / "config.json").exists() else []
    for folder in folders:
        if names := [name for name in left_out(folder) if not (name == f"{OWN_BASE}/" and is_adapter(folder))]:
            notes.append(f"note: left out, as the model does not need them, from {folder}: {', '.join(names)}")
    return notes
