"""A run on one rank, from claiming its folder to the export."""

import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from megatron_patch.checkpoint.manifest import checkpoint_path
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.locate import locate
from megatron_patch.models.source import ModelSource, open_model
from megatron_patch.models.start import check_keys_fit, open_start
from megatron_patch.models.tuning.peft_export import serving_note, write_adapter
from megatron_patch.models.tuning.plan import describe_tuning, plan_tuning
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
from megatron_patch.training.saving import best_step
from megatron_patch.training.trainer import Trainer


def run_training(config: Config, device: str, make_task: Callable[[ModelSource, Config], Task]) -> None:
    started_at, everyone, run_dir = time.monotonic(), patient_group(), Path(config.run.dir)
    stop = StopRequest(signal.SIGTERM, signal.SIGUSR1)  # while it starts, Ctrl-C still ends it at once
    folder = RunFolder(run_dir) if everyone.rank() == 0 else None
    checkpoint = newest_whole_checkpoint(run_dir, everyone)
    if checkpoint:
        source, state = _open_stored(checkpoint, config)
    else:
        source = open_start(config)
        path = config.model.path or config.lora.path or f"{config.model.vision} and {config.model.language}"
        state = TrainingState(path, model_identity(path), fixed_settings(config, source.location.task))
    layout = plan_layout(config, source.architecture, device, everyone.size())
    tuning = plan_tuning(source, config)
    task = make_task(source, config)
    data = on_first_rank(everyone, lambda: folder.dataset(config, resuming=bool(checkpoint)) if folder else "")
    groups = init_groups(layout, everyone, config.runtime.timeout_minutes)
    trainer = Trainer(config, source, task, groups, data, state)
    reporter = None
    if folder:
        folder.begin(config, state.step)
        reporter = Reporter(config, folder.run_id, state.step if checkpoint else None)
        reporter.say(f"{f'Resuming at step {state.step}' if checkpoint else f'Training {state.model_path}'}: {layout}")
        reporter.say(describe_tuning(source, tuning))
    stop.listen_for(signal.SIGINT)
    stopped_by = run_loop(trainer, reporter, stop, started_at)
    trainer.close()
    if folder and reporter:
        reporter.close()
        _finish(folder, trainer, stopped_by)
    everyone.barrier().wait()


def _open_stored(checkpoint: Path, config: Config) -> tuple[ModelSource, TrainingState]:
    location = locate(str(checkpoint), weights=True)
    if not (location.manifest and location.manifest.training):
        raise UserError(f"{location.folder} holds only weights. Give it as model.path, with a new run.dir.")
    state, source = TrainingState(**location.manifest.training), open_model(location)
    check_can_resume(state, config)
    check_keys_fit(source, config)
    return source, state


def _finish(folder: RunFolder, trainer: Trainer, stopped_by: str | None) -> None:
    step, best_by = trainer.state.step, trainer.task.best_by
    if stopped_by:
        saved = checkpoint_path(folder.path, step)
        print(f"Stopped by {stopped_by}, and saved {saved}. The same command resumes.", flush=True)
        return
    wants_best = (trainer.config.run.export or ("best" if best_by else "last")) == "best"
    chosen = (best_step(folder.path, best_by) if wants_best else None) or step
    source = open_model(locate(str(checkpoint_path(folder.path, chosen)), weights=True))
    if source.adapter and source.location.manifest:  # its frozen files may have been written long ago
        source.location.manifest.check(source.location.folder)
    writers = {"hf": partial(write_huggingface, source)}
    if source.adapter and source.adapter.base:
        writers["adapter"] = partial(write_adapter, source)
    if folder.exported_step(writers) != chosen:
        folder.export(chosen, writers)
    which = "" if chosen == step else f" of step {chosen}, the best in validation,"
    print(f"Finished at step {step}. The Hugging Face checkpoint{which} is in {folder.path / 'hf'}", flush=True)
    if "adapter" in writers:
        print(
            *filter(None, [f"The adapter is in {folder.path / 'adapter'}", serving_note(source)]), sep="\n", flush=True
        )
