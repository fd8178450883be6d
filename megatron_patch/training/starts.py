"""What a run's latest start has recorded for later commands. Reading it needs neither torch nor the run's lock."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.checkpoint.runs import exported_step, read_stamp


@dataclass(frozen=True)
class Ending:
    """Training is over, and its last step is saved and evaluated. With this, the export needs no task and no ranks."""

    step: int
    best_by: str | None
    has_adapter: bool


def stamp_key(shards: str) -> str:
    """Under which the run notes what its folder of this name was sharded from."""
    return shards.replace("shards", "sharded")


def own_shards(run_dir: Path, name: str) -> Path | None:
    """Its folder of this name, if the run has sharded annotations into it. It may be gone."""
    return run_dir / name if (read_stamp(run_dir) or {}).get(stamp_key(name)) else None


def latest_start(run_dir: Path) -> dict[str, Any]:
    return ((read_stamp(run_dir) or {}).get("starts") or [{}])[-1]


def read_ending(run_dir: Path) -> Ending | None:
    stored = latest_start(run_dir).get("ending")
    return Ending(**stored) if stored and stored["step"] == max(saved_checkpoints(run_dir), default=None) else None


def export_status(run_dir: Path) -> Literal["unfinished", "due", "exported"]:
    if exported_step(run_dir) is not None:
        return "exported"
    return "due" if read_ending(run_dir) else "unfinished"
