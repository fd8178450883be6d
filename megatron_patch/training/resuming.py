"""What a checkpoint stores about its run, and finding the newest one that can be trusted."""

import hashlib
import sys
from dataclasses import dataclass, field, fields
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_patch.checkpoint.huggingface import is_adapter, is_hub_id
from megatron_patch.checkpoint.manifest import (
    MANIFEST,
    DamagedCheckpointError,
    Manifest,
    checkpoint_path,
    saved_checkpoints,
)
from megatron_patch.config.data import TILE_KEYS
from megatron_patch.config.schema import TASK_SECTIONS, Config
from megatron_patch.errors import UserError
from megatron_patch.files import set_aside
from megatron_patch.models.locate import locate
from megatron_patch.runtime.groups import from_all_ranks, on_first_rank

#: They decide what a row holds. The loader itself checks the keys that decide the samples' order.
ROW_KEYS = (
    "seq_length",
    "packing",
    "packing_buffer",
    "max_pixels",
    "video_max_pixels",
    "video_max_frames",
    "video_fps",
    *TILE_KEYS,
)
#: The checkpoint holds what these made, so they may be left out when a run resumes.
START_KEYS = (
    *(f"model.{key}" for key in ("new_tokens", "vision", "language", "projector", "image_size", "select_layer")),
    "lora.path",
)
MODEL_KEYS = ("model.freeze", "model.unfreeze", "model.unfreeze_tower_blocks", *START_KEYS)
SAMPLED_BYTES = 1 << 20


@dataclass(frozen=True)
class TrainingState:
    """Stored as JSON in the manifest. The schedule and the random state follow from the step."""

    model_path: str  #: what the run started from
    model: str | None  #: its `model_identity`
    settings: dict[str, Any]  #: `fixed_settings`
    step: int = 0
    samples: int = 0  #: consumed, skipped ones included
    skipped: int = 0
    updates: int = 0  #: steps that changed the weights
    streams: dict[str, str] = field(default_factory=dict)  #: each stream's position


def newest_whole_checkpoint(run_dir: Path, everyone: dist.ProcessGroup) -> Path | None:
    """The ranks share the checksums out. Damaged checkpoints are set aside if an earlier one is whole."""
    damaged: dict[Path, str] = {}
    for folder in reversed(on_first_rank(everyone, lambda: saved_checkpoints(run_dir)).values()):
        try:
            Manifest.read(folder).check(folder, everyone.rank(), everyone.size())
            problem = None
        except DamagedCheckpointError as error:
            problem = str(error)
        if problem := next(filter(None, from_all_ranks(everyone, problem)), None):
            damaged[folder] = problem
        else:
            on_first_rank(everyone, lambda: _retire(damaged))
            return folder
    if damaged:
        raise UserError(f"{next(iter(damaged.values()))} No earlier one is whole. Restore one, or use a new run.dir.")
    return None


def _retire(damaged: dict[Path, str]) -> None:
    for folder, problem in damaged.items():
        aside = set_aside(folder, "damaged")
        print(f"warning: {problem} It is now {aside.name}; using the one before it.", file=sys.stderr, flush=True)


def model_identity(path: str) -> str | None:
    """Tells models apart without reading them whole, wherever they lie. None if `path` is gone."""
    if is_hub_id(path):
        return f"hub:{path}"
    try:
        folder = Path(path) if is_adapter(Path(path)) else locate(path, weights=False).folder
    except UserError:
        return None
    digest = hashlib.sha256()
    files = sorted([*folder.glob("*.safetensors"), *folder.glob(MANIFEST)])
    for file in files:
        with file.open("rb") as opened:
            opened.seek(max(0, file.stat().st_size - SAMPLED_BYTES))
            digest.update(opened.read())
    return digest.hexdigest() if files else None


def fixed_settings(config: Config, task: str = "chat") -> dict[str, Any]:
    keys = [*MODEL_KEYS, *(f"data.{key}" for key in ROW_KEYS)]
    if section := TASK_SECTIONS.get(task):
        keys += [f"{section}.{each.name}" for each in fields(getattr(config, section))]
    return {key: _setting(config, key) for key in keys}


def _setting(config: Config, key: str) -> Any:
    """As JSON stores it, and as a user would type it."""
    value = attrgetter(key)(config)
    if key in ("model.freeze", "model.unfreeze"):
        value = sorted({part.lower() for part in value})
    return f"[{','.join(map(str, value))}]" if isinstance(value, list | tuple) else value


def check_can_resume(state: TrainingState, config: Config) -> None:
    run_dir = Path(config.run.dir)
    if config.model.path and config.model.path != state.model_path:
        _check_same_model(state, config.model.path, run_dir)
    changed = [
        f"{key}={'null' if was is None else was}"
        for key, was in state.settings.items()
        if _setting(config, key) != was and (attrgetter(key)(config) or key not in START_KEYS)
    ]
    if changed:
        raise UserError(
            f"This run can only resume as it started, with {' '.join(changed)}. "
            f"Change that back, or start a new run.dir with model.path={run_dir}."
        )


def _check_same_model(state: TrainingState, path: str, run_dir: Path) -> None:
    named = Path(path).resolve()
    if named.parent == (run_dir / "checkpoints").resolve() and named != checkpoint_path(run_dir, state.step).resolve():
        raise UserError(
            f"model.path={path} is not this run's newest checkpoint, which is at step {state.step}. To roll back, "
            "move the later checkpoints away and leave model.path as it was. To branch off, use a new run.dir."
        )
    if not named.is_relative_to(run_dir.resolve()) and model_identity(path) not in (None, state.model):
        raise UserError(
            f"{run_dir} holds a run that started from {state.model_path}, and model.path={path} is another model. "
            "Change it back to resume, or use a new run.dir."
        )
