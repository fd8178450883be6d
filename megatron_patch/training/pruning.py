"""Which of a run's checkpoints is its best, and which it no longer needs."""

import contextlib
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import MANIFEST, Manifest, saved_checkpoints
from megatron_patch.checkpoint.runs import Hold, read_metrics
from megatron_patch.errors import UserError
from megatron_patch.files import set_aside

logger = logging.getLogger(__name__)


def best_line(lines: Iterable[dict[str, Any]], measure: str | None) -> dict[str, Any] | None:
    """The evaluation with the highest `measure`, and then the lowest loss. The earlier one wins a tie."""
    evaluations = [line for line in lines if line.get("eval_loss") is not None]
    return min(evaluations, key=lambda line: (-(line.get(f"eval_{measure}") or 0.0), line["eval_loss"]), default=None)


def best_step(run_dir: Path, measure: str | None, unsaved: int | None = None) -> int | None:
    """Among the steps that have a checkpoint, and `unsaved`."""
    steps = {*saved_checkpoints(run_dir), unsaved}
    line = best_line((line for line in read_metrics(run_dir) if line["step"] in steps), measure)
    return line["step"] if line else None


def prune(run_dir: Path, run_id: str, keep: int, measure: str | None) -> None:
    """Keeps the newest, the last `keep` that were scheduled, the best, and the last one before any explosion."""
    states = _own_states(run_dir, run_id)
    scheduled = [step for step, state in states.items() if not state.get("only_as_best")]
    sound = [step for step, state in states.items() if not state.get("exploded")]
    kept = {*list(states)[-1:], *scheduled[-keep:], *sound[-1:], best_step(run_dir, measure)}
    for step, folder in saved_checkpoints(run_dir).items():
        if step in states and step not in kept and remove(folder):
            logger.info("Removed %s, as run.keep=%d.", folder, keep)


def remove(checkpoint: Path) -> bool:
    """Leaves a checkpoint that is a link, holds files of the user's, or is being read."""
    with contextlib.suppress(OSError, UserError):
        held = {str(path.relative_to(checkpoint)) for path in checkpoint.rglob("*") if not path.is_dir()}
        if not checkpoint.is_symlink() and held <= {MANIFEST, *Manifest.read(checkpoint).files}:
            hold = Hold(checkpoint, alone=True)
            doomed = checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.partial-removal"))
            hold.release()
            shutil.rmtree(doomed)
            return True
    return False


def set_exploded_aside(run_dir: Path, run_id: str) -> None:
    """So that a run that has diverged resumes from before that."""
    saved = saved_checkpoints(run_dir)
    for step, state in reversed(_own_states(run_dir, run_id).items()):
        if not state.get("exploded"):
            break
        logger.info("The loss had exploded by step %d, which is now %s.", step, set_aside(saved[step], "diverged"))


def _own_states(run_dir: Path, run_id: str) -> dict[int, dict[str, Any]]:
    """Of the readable checkpoints that no other run wrote, oldest first."""
    states = {}
    for step, folder in saved_checkpoints(run_dir).items():
        with contextlib.suppress(UserError):
            if (state := Manifest.read(folder).training) and state.get("run_id", run_id) == run_id:
                states[step] = state
    return states
