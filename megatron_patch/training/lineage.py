"""The evaluations that a branch inherits. Its own record keeps them, since the origin may be removed."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.runs import read_metrics, read_stamp
from megatron_patch.config.schema import Config
from megatron_patch.data.listing import listed_in
from megatron_patch.training.start import Start, changes_rows
from megatron_patch.training.state import TrainingState


def evaluations(run_dir: Path) -> list[dict[str, Any]]:
    """One line for each evaluated step, in order. An inherited one has `run`: whose it is, relative to `run_dir`."""
    beginnings = [start for start in (read_stamp(run_dir) or {}).get("starts", []) if "origin" in start]
    inherited = beginnings[-1].get("evaluations", []) if beginnings else []
    own = [line for line in read_metrics(run_dir) if "eval_loss" in line]
    return list({line["step"]: line for line in inherited + own}.values())


def evaluations_to_inherit(start: Start) -> list[dict[str, Any]]:
    """The origin's up to the branch point, if they can be compared with those to come."""
    parent, here = start.origin.run_dir, Path(start.config.run.dir).resolve()
    if not (parent and start.before) or changes_rows(start.changes):
        return []
    validation = _validation(start.config, start.state)
    if not validation or validation != _validation(start.before, start.origin.state):
        return []
    return [
        {name: value for name, value in line.items() if not isinstance(value, dict)}
        | {"run": os.path.relpath((parent / line.get("run", ".")).resolve(), here)}
        for line in evaluations(parent)
        if line["step"] <= start.state.step
    ]


def _validation(config: Config, state: TrainingState) -> list[object] | None:
    """What identifies the rows that are evaluated, wherever they lie. None if that is not known."""
    fingerprints = [each.get("fingerprint") for each in state.provenance.get("datasets", []) if "member" in each]
    evaluated = [each for each in listed_in(config.data) if each.validates or not config.data.val_paths]
    endings = [replace(each.address, place="") for each in evaluated]
    return [fingerprints, endings] if fingerprints and all(fingerprints) else None
