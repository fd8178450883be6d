"""Finds the samples of one step of a run. Where the run has recorded them, this needs no torch."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_patch.checkpoint.runs import read_metrics, read_stamp
from megatron_patch.errors import UserError
from megatron_patch.training import step_samples
from megatron_patch.training.step_samples import StepSamples


def find_step(run_dir: Path, step: int, settings: Sequence[str] = ()) -> tuple[Path, StepSamples]:
    """And the run that took it, which for a branch may be its origin. `settings` say where the data are now."""
    if not (stamp := read_stamp(run_dir)) or stamp.get("starts") == []:
        raise UserError(f"--step needs the folder of a run, and {run_dir} is none.")
    if recorded := step_samples.read(run_dir, step):
        return run_dir, recorded
    lines = {line["step"]: line for line in read_metrics(run_dir) if "loss" in line}
    if step in lines:
        from megatron_patch.inspection.replay import replay_step

        return run_dir, replay_step(run_dir, step, lines, settings)
    begins = [start for start in stamp.get("starts", []) if "origin" in start]
    if begins and begins[-1]["origin"] and step <= begins[-1]["step"]:
        return find_step(_origin(run_dir, begins[-1]["origin"], step), step, settings)
    taken = f"it has those from {min(lines)} to {max(lines)}" if lines else "it has taken none yet"
    raise UserError(f"{run_dir} has no step {step}: {taken}.")


def listing(found: StepSamples) -> Iterator[str]:
    """A line of JSON for each sample."""
    for sample in found.samples:
        marks = {"pieces": [number + 1 for number in sample.pieces], "skipped_step": found.skipped}
        yield json.dumps(sample.named() | {name: mark for name, mark in marks.items() if mark})


def _origin(run_dir: Path, noted: dict, step: int) -> Path:
    origin = (run_dir / noted["dir"]).resolve()
    stamp, intro = read_stamp(origin) or {}, f"{run_dir} branched off after step {step} from the run in {origin}"
    if stamp.get("id") != noted["id"]:
        raise UserError(f"{intro}, which is no longer there. Inspect that run where it is now.")
    if any(start["step"] < step for start in stamp.get("starts", [])[noted["starts"] :]):
        raise UserError(f"{intro}, which has since been rolled back over that step. Its samples are no longer known.")
    return origin
