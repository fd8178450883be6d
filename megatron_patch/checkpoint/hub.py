"""From a hub id to a local folder."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.huggingface import INDEX, MODEL_FILES, TRAINER_FILES, WEIGHT_FILES, is_adapter
from megatron_patch.errors import UserError

# A checkpoint's code is only ever copied, for an export in a format that needs it.
_SMALL_FILES = (
    *("*.json", "*.txt", "*.jinja", "*.model", "*.py"),
    *("*LICEN[CS]E*", "NOTICE*", "COPYING*", "USE_POLICY*"),
)


def is_hub_id(path: str) -> bool:
    """True for owner/name, unless a local folder has the owner's name: a mistyped path must not start a download."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)) and not Path(path).parent.is_dir()


def fetch(path: str, *, weights: bool, revision: str | None = None) -> Path:
    """A local folder as it is, or a hub repository's snapshot, whose name is its commit."""
    if Path(path).is_dir():
        return Path(path)
    if Path(path).exists():
        raise UserError(f"The model {path} is a file. Give the folder that holds config.json.")
    if not is_hub_id(path):
        raise UserError(f"The model folder {path} does not exist.")
    folder = _download(path, revision, _SMALL_FILES)
    if weights and is_adapter(folder):
        return _download(path, revision, _SMALL_FILES + WEIGHT_FILES, (*TRAINER_FILES, *MODEL_FILES, "checkpoint-*"))
    if weights:
        folder = _download(path, revision, (*_SMALL_FILES, "*.safetensors"))
        if not any(folder.glob("model*.safetensors")) and not (folder / INDEX).exists():
            return _download(path, revision, (*_SMALL_FILES, "pytorch_model*.bin"))
    return folder


def _download(repository: str, revision: str | None, wanted: Iterable[str], unwanted: Iterable[str] = ()) -> Path:
    from huggingface_hub import snapshot_download

    patterns: dict[str, Any] = {"allow_patterns": list(wanted), "ignore_patterns": list(unwanted)}
    try:
        return Path(snapshot_download(repository, revision=revision, **patterns))
    except Exception as error:  # the hub's client has no common base class for HTTP, network and cache errors
        reason, what = str(error).strip().splitlines()[0], f"its revision {revision}" if revision else "it"
        raise UserError(
            f"The model {repository} is not a folder, and the Hugging Face Hub did not give {what}: {reason}"
        ) from None
