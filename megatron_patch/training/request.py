"""From the words after `train` to a run's keys. What a run has stored are the defaults of its next start."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import DamagedCheckpointError, is_megatron_checkpoint, saved_checkpoints
from megatron_patch.checkpoint.runs import RECIPE, model_of_run, read_stamp
from megatron_patch.config.parse import build_config, overridden, read_keys, read_recipe, repeated_keys
from megatron_patch.config.schema import Config, RunConfig, all_keys
from megatron_patch.data.finding.address import Address
from megatron_patch.errors import UserError
from megatron_patch.planning.keys import PLAIN_LAYOUT
from megatron_patch.registry import TASKS, keys_of_other_tasks
from megatron_patch.training.starts import latest_start
from megatron_patch.training.state import read_state

#: They belong to one start, and the next does not inherit them.
OF_ONE_START = ("run.dir", "run.time_limit_minutes")
#: A stored key that only makes sense with the value that another key had then.
_FOLLOWERS = {
    "parallel.tensor": ("parallel.vision",),
    "parallel.pipeline": ("parallel.virtual_pipeline", "parallel.stage_layers"),
    "parallel.virtual_pipeline": ("parallel.stage_layers",),
    "optimizer.schedule": ("optimizer.decay_steps",),
}


@dataclass(frozen=True)
class Request:
    config: Config
    given: frozenset[str]  #: the keys that came from a recipe or an argument
    warnings: tuple[str, ...] = ()
    layout_is_open: bool = False  #: the user has chosen none, so the run may choose its own
    planned_for: int | None = None  #: if `config` has the layout that an earlier start chose, that start's ranks


def read_request(arguments: Sequence[str], ranks: int | None = None) -> Request:
    """`arguments` are an optional recipe or run folder, and `key=value` pairs. `ranks` is None if it is open."""
    named = _named_run(arguments)
    given = read_keys(arguments[1:] if named else arguments)
    if named and Path(given.setdefault("run.dir", str(named))).resolve() != named.resolve():
        if Path(arguments[0]).is_dir():
            raise UserError(f"{named} is a run, and run.dir names another. To branch off, give run.from={named}.")
        given = overridden(read_recipe(named / RECIPE, of_a_run=True), given)
        named = None
    run_dir = Path(given.get("run.dir", RunConfig.dir))
    if named or any(saved_checkpoints(run_dir)):  # but for step 0, which a run that failed at once may have left
        stored, record = _stored_keys(run_dir), run_dir
    elif origin := given.get("run.from"):
        checkpoint = branch_point(origin)
        stored = _with_data_found(read_state(checkpoint).keys, record := checkpoint.parent.parent)
    else:
        stored, record = {}, None
    layout = {key: stored.get(key, default) for key, default in PLAIN_LAYOUT.items()}
    own = latest_start(record).get("own_layout", {}) if record else {}
    was_open = not stored or own.get("keys") == layout  # unless the user has edited it since
    if was_open and ranks not in (None, own.get("ranks")):
        stored = {key: value for key, value in stored.items() if key not in layout}
    config = _inheriting(stored, given, ranks)
    is_kept = all(config[key] == value for key, value in layout.items())
    is_open = (was_open or not is_kept) and not layout.keys() & given.keys()
    planned_for = own["ranks"] if is_open and is_kept and layout != PLAIN_LAYOUT else None
    return Request(config, frozenset(given), tuple(repeated_keys(arguments)), is_open, planned_for)


def branch_point(path: str) -> Path:
    if not is_megatron_checkpoint(checkpoint := model_of_run(Path(path))):
        raise UserError(f"run.from={path} is no run folder or checkpoint. To start from weights, use model.path.")
    return checkpoint


def _named_run(arguments: Sequence[str]) -> Path | None:
    """The run whose folder, or whose own recipe, comes first."""
    if not arguments or not arguments[0].strip():
        return None
    first = Path(arguments[0])
    if first.is_dir() and not (read_stamp(first) and ((first / RECIPE).exists() or saved_checkpoints(first))):
        raise UserError(f"{first} holds no run to resume. To start one, give model.path, data.path and run.dir.")
    if first.is_dir():
        return first
    stamp = read_stamp(first.parent) if first.name == RECIPE and first.is_file() else None
    return first.parent if stamp and stamp.get("starts") != [] else None


def _stored_keys(run_dir: Path) -> dict[str, Any]:
    """Those of the latest start, which the user may have edited, over those of the newest checkpoint."""
    keys: dict[str, Any] = {}
    for checkpoint in reversed(saved_checkpoints(run_dir).values()):
        try:
            keys = read_state(checkpoint).keys
            break
        except DamagedCheckpointError:
            continue
    if read_stamp(run_dir) and (run_dir / RECIPE).exists():
        keys = {key: value for key, value in keys.items() if key.count(".") == 1}  # a table is replaced whole
        keys = overridden(keys, read_recipe(run_dir / RECIPE, of_a_run=True))
    return _with_data_found(keys, run_dir)


def _with_data_found(keys: dict[str, Any], run_dir: Path) -> dict[str, Any]:
    """A relative path of data starts where it was typed, unless the data have moved away from there."""
    typed_in = (read_stamp(run_dir) or {}).get("working_directory")
    if not typed_in or Path(typed_in) == Path.cwd():
        return keys
    paths = ("data.path", "data.val_path", "data.media_root")
    return keys | {key: found_from(typed_in, keys[key]) for key in paths if keys.get(key)}


def found_from(folder: str, paths: str | list[str]) -> Any:
    """Each with `folder` before it, if it is there."""
    if not isinstance(paths, str):
        return [found_from(folder, path) for path in paths]
    there = os.path.join(folder, paths)  # noqa: PTH118
    place = Address.of(there).place
    return there if os.path.exists(place) or glob.glob(place, recursive=True) else paths  # noqa: PTH110, PTH207


def _outdated(stored: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """The keys whose stored values were meant for a value that has now changed."""
    changed = {name for name in given if given[name] != stored.get(name)}
    outdated = {name for leader in changed for name in _FOLLOWERS.get(leader, ())}
    outdated |= {name for name, key in all_keys().items() if key.follows in changed}
    if "train.task" in changed and given["train.task"] in TASKS:
        of_others = keys_of_other_tasks(given["train.task"])
        outdated |= {name for name, key in all_keys().items() if key.group in of_others}
    return outdated


def _inheriting(stored: Mapping[str, Any], given: Mapping[str, Any], ranks: int | None) -> Config:
    dropped = {*OF_ONE_START, *_outdated(stored, given)}
    config = build_config(overridden({key: stored[key] for key in stored if key not in dropped}, given))
    if stored and ranks and ranks % config.parallel.fewest_ranks:  # the stored layout was for other ranks
        return _inheriting({key: stored[key] for key in stored if not key.startswith("parallel.")}, given, None)
    return config
