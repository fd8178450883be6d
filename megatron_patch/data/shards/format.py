"""What marks a folder as shards of ours, and which version of the format they have."""

import json
from pathlib import Path
from typing import Any

from megatron_patch.errors import UserError

FORMAT_VERSION = 1
MARKER_NAME = "megatron_patch.json"
RECORD_MEMBER = "json"  #: a sample is KEY.json, and KEY.<member> for each member that the record names
SPLITS = ("train", "val", "test")


def read_marker(root: Path) -> dict[str, Any] | None:
    """The marker's content, or None if the folder has none."""
    path = root / MARKER_NAME
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            marker = json.load(file)
        is_newer = marker["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Copy the dataset again, or shard it again.") from None
    if is_newer:
        raise UserError(
            f"{root} has shard format {marker['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade megatron-patch, or shard the annotations again."
        )
    return marker


def write_marker(root: Path, train: int, val: int) -> None:
    marker = {"format_version": FORMAT_VERSION, "samples": {"train": train, "val": val}}
    (root / MARKER_NAME).write_text(json.dumps(marker, indent=2) + "\n")
