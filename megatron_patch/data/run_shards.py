"""The shards that a run makes for itself when `data.path` is an annotation file."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.data.annotations import is_annotation_file
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.data.sources.inputs import open_sources
from megatron_patch.errors import UserError

Stamp = dict[str, Any]  #: what the shards were made from, as JSON


def run_dataset(
    config: DataConfig, shards: Path, before: Stamp | None, note: Callable[[Stamp | None], None], resuming: bool
) -> str:
    """`data.path`, or the folder `shards` with its rows. `before` is what `note` was last given in this run."""
    assert config.path is not None
    source = Path(config.path)
    if before and before["path"] == config.path and not source.exists() and shards.exists():
        return str(shards)
    if not is_annotation_file(config.path):
        return config.path
    listed = (file for each in open_sources([source], ()) for file in (each.path, *each.companions))
    identity = [*map(_digest, dict.fromkeys([source, *listed])), config.val_fraction]
    if before and before["identity"] != identity and resuming:
        raise UserError(
            f"This run cannot resume on other data: {source} or data.val_fraction changed since it was sharded, "
            "or a file that goes with it did. Change it back, or use a new run.dir."
        )
    if not (before and before["identity"] == identity and shards.exists()):
        note(None)
        shutil.rmtree(shards, ignore_errors=True)
        print(write_dataset([source], shards, val_fraction=config.val_fraction).summary(), flush=True)
        note({"path": config.path, "identity": identity})
    return str(shards)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
