"""Which checkpoint a run folder stands for, and keeping a checkpoint from being pruned while it is read."""

import contextlib
import fcntl
import json
import os
import weakref
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import MANIFEST, saved_checkpoints
from megatron_patch.errors import UserError
from megatron_patch.files import read_json

STAMP, RECIPE, METRICS = "run.json", "config.yaml", "metrics.jsonl"


def read_stamp(run_dir: Path) -> dict[str, Any] | None:
    """None unless a run of ours wrote it. Other tools use the name too."""
    try:
        stamp = read_json(run_dir / STAMP)
    except UserError:
        return None
    known = {"id", "sharded", "exported_step", "finished_step", "exports", "starts", "working_directory"}
    keys = {key.partition("-")[0] for key in stamp}  # each dataset of a mixture has a `sharded-N`
    return stamp if isinstance(stamp.get("id"), str) and len(stamp["id"]) == 32 and keys <= known else None


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl. A run that was killed may have left a part of one."""
    path, lines = run_dir / METRICS, []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        with contextlib.suppress(ValueError):
            lines.append(json.loads(line))
    return [line for line in lines if isinstance(line, dict) and isinstance(line.get("step"), int)]


def exported_step(run_dir: Path) -> int | None:
    """None unless the run has finished, and has not saved since."""
    stamp, newest = read_stamp(run_dir) or {}, max(saved_checkpoints(run_dir), default=None)
    if "finished_step" in stamp:
        return stamp["exported_step"] if newest in (stamp["finished_step"], None) else None
    if not stamp.get("exported_step") or "exports" in stamp:
        return None
    # Formats 1 and 2 did not note where a run had ended, but its last step left no time to go.
    ended = any(line["step"] == newest and line.get("seconds_left") == 0 for line in read_metrics(run_dir))
    return stamp["exported_step"] if ended or newest is None else None


def model_of_run(folder: Path) -> Path:
    """A finished run's exported step, or an unfinished run's newest. Any other folder stands for itself."""
    run_dir = folder.parent if folder.name == "checkpoints" else folder
    saved, exported = saved_checkpoints(run_dir), exported_step(run_dir)
    if exported is not None:
        return saved.get(exported, run_dir / "hf")
    return saved[max(saved)] if saved else folder


class Hold:
    """A lock on a checkpoint, until it is released or dropped. Readers share one; pruning needs it alone."""

    def __init__(self, checkpoint: Path, alone: bool = False) -> None:
        """Raises FileNotFoundError if the checkpoint has gone, and BlockingIOError if it cannot be had alone."""
        path = checkpoint / MANIFEST
        file = os.open(path, os.O_RDWR if alone else os.O_RDONLY)  # as NFS requires
        self.release = weakref.finalize(self, _unlock, file, os.getpid())
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            raise
        except OSError:
            pass  # storage without locks
        path.stat()  # it may have been pruned while we waited


def _unlock(file: int, owner: int) -> None:
    if os.getpid() == owner:  # forked workers share the lock, so closing the file would not end it
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
    os.close(file)
