"""Where a run begins: at its own newest whole checkpoint, at another run's, or with a model."""

import copy
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch.distributed as dist

from megatron_patch.checkpoint.hub import is_hub_id, pinned, split_revision, weights_are_elsewhere
from megatron_patch.checkpoint.huggingface import is_adapter
from megatron_patch.checkpoint.manifest import (
    MANIFEST,
    DamagedCheckpointError,
    Manifest,
    checkpoint_path,
    saved_checkpoints,
)
from megatron_patch.checkpoint.runs import model_of_run
from megatron_patch.config.parse import build_config
from megatron_patch.config.schema import Config, all_keys
from megatron_patch.errors import UserError
from megatron_patch.models.fingerprint import fingerprint
from megatron_patch.models.locate import locate
from megatron_patch.models.source import ModelSource, read_model
from megatron_patch.models.start import adapter_base, check_keys_fit, open_model, open_start
from megatron_patch.models.tuning.peft_files import read_peft_config
from megatron_patch.runtime.groups import from_all_ranks, on_first_rank
from megatron_patch.training.request import Request, branch_point
from megatron_patch.training.starts import latest_start
from megatron_patch.training.state import TrainingState, read_state

SAMPLED_BYTES = 1 << 20


@dataclass(frozen=True)
class Origin:
    kind: Literal["new", "resume", "branch"]
    config: Config
    source: ModelSource
    state: TrainingState
    given: frozenset[str] = frozenset()

    @property
    def before(self) -> Config | None:
        """The keys that were in force at its checkpoint."""
        return None if self.kind == "new" else build_config(self.state.keys)

    @property
    def run_dir(self) -> Path | None:
        """Of the run that took the steps so far, unless its checkpoint has been moved out of it."""
        folder = self.source.location.folder
        is_in_place = self.kind != "new" and folder == checkpoint_path(folder.parent.parent, self.state.step)
        return folder.parent.parent if is_in_place else None


def newest_whole_checkpoint(run_dir: Path, everyone: dist.ProcessGroup | None) -> tuple[Path | None, dict[Path, str]]:
    """And what is wrong with each later one. The ranks share the checksums out; without ranks none is read."""
    saved = on_first_rank(everyone, lambda: saved_checkpoints(run_dir)) if everyone else saved_checkpoints(run_dir)
    damaged: dict[Path, str] = {}
    for folder in reversed([folder for step, folder in saved.items() if step > 0]):
        try:
            manifest, problem = Manifest.read(folder), None
            if everyone:
                manifest.check(folder, everyone.rank(), everyone.size())
        except DamagedCheckpointError as error:
            problem = str(error)
        if problem := next(filter(None, from_all_ranks(everyone, problem) if everyone else [problem]), None):
            damaged[folder] = problem
        else:
            return folder, damaged
    if damaged:
        raise UserError(f"{next(iter(damaged.values()))} No earlier one is whole. Restore one, or use a new run.dir.")
    return None, {}


def open_origin(request: Request, checkpoint: Path | None, reads_weights: bool = True) -> Origin:
    """`checkpoint` is the run's own, if it has one. Every rank calls this."""
    config = request.config
    if checkpoint:
        origin = Origin("resume", config, read_model(locate(str(checkpoint), weights=True)), read_state(checkpoint))
    elif config.run.from_:
        point = branch_point(config.run.from_)
        origin = Origin("branch", config, open_model(str(point)), read_state(point))
    else:
        return _new(config, reads_weights)
    if "model.path" in request.given and config.model.path:
        _check_same_model(origin, reads_weights)
    config = _with_first_start(config, build_config(origin.state.keys), origin.state.step)
    check_keys_fit(origin.source, config)
    return replace(origin, config=config, given=request.given)


def _with_first_start(config: Config, before: Config, last_step: int) -> Config:
    """A run's record goes on saying what it began from."""
    config = copy.deepcopy(config)
    config.model.path = before.model.path
    for name, key in all_keys().items():
        if key.affects == "start" and config[name] == key.default:
            config[name] = before[name]
    # Likewise which steps it has skipped.
    skipped = [step for step in before.train.skip_steps if step <= last_step]
    config.train.skip_steps = [*skipped, *config.train.skip_steps]
    return config


def named_models(config: Config) -> list[str]:
    """Those whose weights a new run reads: the model or its parts, and any that a task's keys add."""
    model = config.model
    added = [config[name] for name, key in all_keys().items() if "path" in key.traits and key.affects == "rows"]
    whole = model.path if model.init == "pretrained" else None
    return list(filter(None, [whole, model.vision, model.language, *added]))


def _weights_are_elsewhere(config: Config) -> bool:
    """Those of its model, of its adapter's base, or of any of its parts."""
    if config.model.vision:
        return any(map(weights_are_elsewhere, named_models(config)))
    path = config.model.path or config.lora.path
    if path and is_adapter(Path(path)):
        path = adapter_base(path, read_peft_config(Path(path)))
    return weights_are_elsewhere(path)


def _new(config: Config, reads_weights: bool) -> Origin:
    model = config.model
    needs_none = not reads_weights and _weights_are_elsewhere(config)
    opened = replace(config, model=replace(model, init="random")) if needs_none else config
    # A run that ended before its first checkpoint begins again with the same model.
    with pinned(latest_start(Path(config.run.dir)).get("commits", {})) as commits:
        source = open_start(opened, for_estimate=not reads_weights)
    path, named = model.path or config.lora.path or f"{model.vision} and {model.language}", source.named
    if Path(path).exists():  # so that it means the same from elsewhere, and after a run that it names has gone on
        path = str(model_of_run(Path(path)).resolve())
    elif is_hub_id(path):
        path = split_revision(path)[0]
    is_told_by_weights = reads_weights and model.path and model.init == "pretrained"
    state = TrainingState(path, fingerprint(named) if named and is_told_by_weights else None, commits=commits)
    return Origin("new", config, source, state)


def _check_same_model(origin: Origin, reads_weights: bool) -> None:
    path, state, run_dir = str(origin.config.model.path), origin.state, Path(origin.config.run.dir)
    named = Path(path).resolve()
    if named.parent == (run_dir / "checkpoints").resolve() and named != checkpoint_path(run_dir, state.step).resolve():
        raise UserError(
            f"model.path={path} is not this run's newest checkpoint, which is at step {state.step}. To roll back "
            f"to it, give run.from={path} and a new run.dir."
        )
    is_gone = path == state.keys.get("model.path") and not named.exists()  # it would look like a hub id
    if not (is_gone or named.is_relative_to(run_dir.resolve())) and _is_another_model(path, state, reads_weights):
        raise UserError(
            f"This run started from {state.model_path}, and model.path={path} is now another model. "
            "Leave model.path out to go on from the checkpoint, or use a new run.dir."
        )


def _is_another_model(path: str, state: TrainingState, reads_weights: bool) -> bool:
    if is_hub_id(path):  # its weights are not downloaded again only to be compared
        repository, revision = split_revision(path)
        is_recorded = path in state.commits or revision in (None, *state.commits.values())
        return repository != state.model_path or not is_recorded
    if not Path(path).exists():
        return False
    if state.fingerprint:
        return reads_weights and fingerprint(open_model(path, together=True)) != state.fingerprint
    return state.model is not None and sampled_identity(path) not in (None, state.model)


def sampled_identity(path: str) -> str | None:
    """All that formats 1 and 2 know of a run's first model: the end of each file."""
    folder = Path(path) if is_adapter(Path(path)) else locate(path, weights=False).folder
    digest = hashlib.sha256()
    files = sorted([*folder.glob("*.safetensors"), *folder.glob(MANIFEST)])
    for file in files:
        with file.open("rb") as opened:
            opened.seek(max(0, file.stat().st_size - SAMPLED_BYTES))
            digest.update(opened.read())
    return digest.hexdigest() if files else None
