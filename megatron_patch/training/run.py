"""A run on one rank, from claiming its folder to the export."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from megatron_patch.checkpoint.descriptions import without_videos
from megatron_patch.checkpoint.huggingface import fetch
from megatron_patch.checkpoint.manifest import is_megatron_checkpoint, saved_checkpoints
from megatron_patch.checkpoint.runs import exported_step, model_of_run
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.export_files import describe_changes
from megatron_patch.models.notes import left_out_notes
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import describe_tuning, plan_tuning
from megatron_patch.runtime.groups import init_groups, long_timeout_group, on_first_rank
from megatron_patch.runtime.process import StopRequest
from megatron_patch.tasks.base import Task
from megatron_patch.training.divergence import DivergedError
from megatron_patch.training.feeding import Feed
from megatron_patch.training.finishing import finish
from megatron_patch.training.keys import sets_budgets
from megatron_patch.training.log import RunLog
from megatron_patch.training.loop import OUT_OF_TIME, run_loop
from megatron_patch.training.pruning import set_exploded_aside
from megatron_patch.training.reporting import Reporter
from megatron_patch.training.request import Request
from megatron_patch.training.resuming import newest_whole_checkpoint, open_origin
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.start import Start
from megatron_patch.training.trainer import Trainer

logger = logging.getLogger(__name__)

type MakeTask = Callable[[ModelSource, Config], Task]


def run_training(request: Request, device: str, make_task: MakeTask) -> int:
    """Returns the command's exit status."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(RunLog().listening())
        try:
            return _run(request, device, make_task, log, stack)
        except UserError as error:
            log.record(f"error: {error}")
            raise


def _run(request: Request, device: str, make_task: MakeTask, log: RunLog, stack: contextlib.ExitStack) -> int:
    started_at, everyone, run_dir = time.monotonic(), long_timeout_group(), Path(request.config.run.dir)
    stop = StopRequest(signal.SIGUSR1)  # until there is work to save, the other signals end it at once
    folder = stack.enter_context(RunFolder(run_dir).held()) if everyone.rank() == 0 else None
    checkpoint, damaged = newest_whole_checkpoint(run_dir, everyone)
    origin = open_origin(request, checkpoint)
    config, source = origin.config, origin.source
    layout = plan_layout(config, source.architecture, device, everyone.size())
    tuning = plan_tuning(source, config)
    task = make_task(source, config)
    parent = source.location.folder.parent.parent if origin.kind == "branch" else None
    data = on_first_rank(everyone, lambda: folder.dataset(config.data, bool(checkpoint), parent) if folder else "")
    groups = init_groups(layout, everyone, config.runtime.timeout_minutes)
    feed = Feed(task, groups, data)  # first, so that any fault in the data shows before the weights load
    start = Start.judge(origin, task, device, feed.validates)
    run_id = on_first_rank(everyone, lambda: folder.run_id if folder else "")
    start = replace(start, state=replace(feed.position(start), run_id=run_id))
    is_complete = start.is_complete(feed.samples_per_pass)
    step, stopped_by = start.state.step, 0

    if not (is_complete and on_first_rank(everyone, lambda: exported_step(run_dir) is not None)):
        lines = [] if is_complete else start.describe(feed.samples_per_pass, *feed.first_step_size())
        trainer, reporter = Trainer(start, task, groups, feed), None
        if folder:
            folder.begin(start, damaged)
            reporter = Reporter(start, log, task.best_by)
            stack.callback(reporter.close)
            heading = [f"{_beginning(start)}: {layout}", describe_tuning(source, tuning)]
            logger.info("\n".join([*heading, *lines, *_notes(start, task)]))
        everyone.barrier().wait()
        log.open(run_dir)
        stopped_by, step = _train(trainer, reporter, stop, started_at), trainer.state.step
    feed.close()
    if folder and stopped_by:
        cause = "run.time_limit_minutes" if stopped_by == OUT_OF_TIME else signal.Signals(stopped_by).name
        logger.info("Stopped by %s at step %d. The same command %s.", cause, step, _outlook(run_dir))
    elif folder and finish(folder, start.config.run, task, step, trained=not is_complete):
        log.open(run_dir)  # also when this start only wrote an export again
    everyone.barrier().wait()
    return 128 + stopped_by if stopped_by in (signal.SIGTERM, signal.SIGINT) else 0


def _train(trainer: Trainer, reporter: Reporter | None, stop: StopRequest, started_at: float) -> int:
    run_dir = Path(trainer.config.run.dir)
    stop.listen_for(signal.SIGTERM, signal.SIGINT)
    try:
        stopped_by = run_loop(trainer, reporter, stop, started_at)
    except DivergedError as error:
        trainer.saver.wait()
        on_first_rank(trainer.groups.everyone, lambda: set_exploded_aside(run_dir, str(trainer.state.run_id)))
        raise UserError(
            f"{error}. Those weights were neither saved nor exported. Lower optimizer.lr, or check the other "
            f"optimizer keys and the model's values; the run then {_outlook(run_dir)}."
        ) from None
    trainer.saver.close()
    return stopped_by


def _beginning(start: Start) -> str:
    if start.origin.kind == "new":
        return f"Training {start.state.model_path}"
    if start.origin.kind == "branch":
        return f"Branching from {start.origin.source.location.folder} at step {start.state.step}"
    return f"Resuming at step {start.state.step}"


def _notes(start: Start, task: Task) -> list[str]:
    """How the export will differ from the model's folder."""
    if start.origin.kind != "new":
        return []
    files, patches = task.source.location.files, task.export_patches()
    certain = describe_changes(files, patches if sets_budgets(start.config) else without_videos(patches))
    lines = [line if line in certain else f"{line}, if a video trains" for line in describe_changes(files, patches)]
    model, named = start.config.model, task.source.named
    folders = [
        fetch(path, weights=False)
        for path in (start.config.lora.path, model.path, model.vision, model.language)
        if path
    ]
    if named and named.named and not named.named.in_memory:  # an adapter's base
        folders.append(named.named.location.files)
    return lines + left_out_notes(folder for folder in folders if not is_megatron_checkpoint(model_of_run(folder)))


def _outlook(run_dir: Path) -> str:
    saved = saved_checkpoints(run_dir)
    return f"resumes from {saved[max(saved)]}" if any(saved) else "starts again"
