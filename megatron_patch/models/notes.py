"""What a conversion or a run says about its source."""

from collections.abc import Iterable
from pathlib import Path

from megatron_patch.checkpoint.descriptions import left_out
from megatron_patch.checkpoint.huggingface import fetch, is_adapter
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.base import OWN_BASE


def conversion_notes(path: str, source: ModelSource) -> list[str]:
    """Which checkpoint of a run `path` stood for, and which of the user's files the result does not hold."""
    named, notes = fetch(path, weights=False), []
    if is_adapter(named):
        base = source.named
        assert base is not None
        folders = list(dict.fromkeys([named, *([] if base.in_memory else [base.location.files])]))
    else:
        folders = [named if source.in_memory else source.location.files]
        if not source.in_memory and source.location.folder != named:
            notes.append(f"note: {path} stands for its checkpoint {source.location.folder}.")
    return notes + left_out_notes(folders)


def left_out_notes(folders: Iterable[Path]) -> list[str]:
    notes = []
    for folder in dict.fromkeys(folders):
        if names := [name for name in left_out(folder) if not (name == f"{OWN_BASE}/" and is_adapter(folder))]:
            notes.append(f"note: left out, as the model does not need them, from {folder}: {', '.join(names)}")
    return notes
