"""The one command that takes a run back to before a step, and leaves the run's folder as it is."""

import contextlib
import shlex
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.checkpoint.runs import RECIPE
from megatron_patch.config.keys import as_typed
from megatron_patch.config.schema import Config, all_keys
from megatron_patch.errors import UserError
from megatron_patch.files import free_path
from megatron_patch.training.state import read_state


def rollback_advice(run_dir: Path, step: int, config: Config) -> str:
    """How to train again without `step`, and with the keys of `config` that have changed since."""
    place = run_dir if run_dir.name not in ("", "..") else run_dir.resolve()
    keys: dict[str, Any] = {"run.dir": free_path(place, "{path.name}-{number}")}
    skips = {"train.skip_steps": sorted({*config.train.skip_steps, step})}
    for at, checkpoint in reversed(saved_checkpoints(run_dir).items()):
        with contextlib.suppress(UserError):
            if 0 < at < step and not (state := read_state(checkpoint)).exploded:
                keys = {"run.from": checkpoint} | keys | _changed_since(state.keys, config) | skips
                return f"To roll back to step {at} and leave step {step} out, run: {_command([], keys)}"
    return (
        f"{run_dir} has no checkpoint before step {step}; run.keep and run.save_every decide which there are. "
        f"To train again from its start and leave that step out, run: {_command([run_dir / RECIPE], keys | skips)}"
    )


def _changed_since(stored: dict[str, Any], config: Config) -> dict[str, Any]:
    now = config.flat()
    may_change = {name for name, key in all_keys().items() if key.affects in ("steps", "length")}
    names = [name for name in now | stored if ".".join(name.split(".")[:2]) in may_change]
    return {name: now.get(name) for name in names if now.get(name) != stored.get(name, _default(name))}


def _default(name: str) -> Any:
    """A checkpoint lacks the keys that came after its release."""
    return all_keys()[name].default if name in all_keys() else None


def _command(first: list[Path], keys: dict[str, Any]) -> str:
    words = [*map(str, first), *(f"{name}={as_typed(value)}" for name, value in keys.items())]
    return f"megatron-patch train {shlex.join(words)}"
