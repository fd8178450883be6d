"""A run on one rank, from claiming its folder to the export."""

import signal
import time
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from megatron_patch.checkpoint.manifest import checkpoint_path
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.locate import Location, locate
from megatron_patch.models.source import ModelSource, open_model
from megatron_patch.runtime.groups import init_groups, on_first_rank, patient_group
from megatron_patch.runtime.signals import StopRequest
from megatron_patch.tasks.base import Task
from megatron_patch.training.loop import run_loop
from megatron_patch.training.reporting import Reporter
from megatron_patch.training.resuming import (
    TrainingState,
    check_can_resume,
    fixed_settings,
    model_identity,
    newest_whole_checkpoint,
)
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.trainer import Trainer


def run_training(config: Config, device: str, make_task: Callable[[ModelSource, Config], Task]) -> None:
    started_at, everyone, run_dir = time.monotonic(), patient_group(), Path(config.run.dir)
    stop = StopRequest(signal.SIGTERM, signal.SIGUSR1)  # while it starts, Ctrl-C still ends it at once
    folder = RunFolder(run_dir) if everyone.rank() == 0 else None
    checkpoint = newest_whole_checkpoint(run_dir, everyone)
    if checkpoint:
        source = open_model(locate(str(checkpoint), weights=True))
        state = _stored_state(source.location, config)
    else:
        source = open_start(config)
        path = str(config.model.path)
        state = TrainingState(path, model_identity(path), fixed_settings(config))
    layout = plan_layout(config, source.architecture, device, everyone.size())
    task = make_task(source, config)
    data = on_first_rank(everyone, lambda: folder.dataset(config, resuming=bool(checkpoint)) if folder else "")
    groups = init_groups(layout, everyone, config.runtime.timeout_minutes)
    trainer = Trainer(config, source, task, groups, data, state)
    reporter = None
    if folder:
        folder.begin(config, state.step)
        reporter = Reporter(config, folder.run_id, state.step if checkpoint else None)
        reporter.say(f"{f'Resuming at step {state.step}' if checkpoint else f'Training {config.model.path}'}: {layout}")
    stop.listen_for(signal.SIGINT)
    stopped_by = run_loop(trainer, reporter, stop, started_at)
    trainer.close()
    if folder and reporter:
        reporter.close()
        _finish(folder, trainer.state.step, stopped_by)
    everyone.barrier().wait()


def open_start(config: Config, layers: int | None = None) -> ModelSource:
    """The model that a new run starts from."""
    if config.model.path is None:
        raise UserError("Set model.path to a hub id, a Hugging Face folder or a Megatron checkpoint.")
    random = config.model.init == "random"
    location = locate(config.model.path, weights=not random)
    if location.manifest and dist.is_initialized():
        location.manifest.check(location.folder, dist.get_rank(), dist.get_world_size())
    return open_model(location, random_seed=config.train.seed if random else None, layers=layers)


def _stored_state(location: Location, config: Config) -> TrainingState:
    if not (location.manifest and location.manifest.training):
        raise UserError(f"{location.folder} holds only weights. Give it as model.path, with a new run.dir.")
    state = TrainingState(**location.manifest.training)
    check_can_resume(state, config)
    return state


def _finish(folder: RunFolder, step: int, stopped_by: str | None) -> None:
    checkpoint = checkpoint_path(folder.path, step)
    if stopped_by:
        print(f"Stopped by {stopped_by}, and saved {checkpoint}. The same command resumes.", flush=True)
        return
    if folder.exported_step != step:
        folder.export(step, lambda into: write_huggingface(open_model(locate(str(checkpoint), weights=True)), into))
    print(f"Finished at step {step}. The Hugging Face checkpoint is in {folder.path / 'hf'}", flush=True)
