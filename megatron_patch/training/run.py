"""A run on one rank, from claiming its folder to the export."""

import contextlib
import logging
import math
import signal
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from megatron_patch.checkpoint.descriptions import without_videos
from megatron_patch.checkpoint.hub import fetch, fetching_together, pinned
from megatron_patch.checkpoint.manifest import is_megatron_checkpoint
from megatron_patch.checkpoint.runs import exported_step, model_of_run
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.datasets.overlap import warn_of_overlap
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.export_files import describe_changes
from megatron_patch.models.notes import carried_note, left_out_notes
from megatron_patch.models.tuning.plan import describe_tuning, plan_tuning
from megatron_patch.planning.job import with_keys
from megatron_patch.planning.memory import GIB
from megatron_patch.runtime.groups import Groups, from_all_ranks, init_groups, long_timeout_group, on_first_rank
from megatron_patch.runtime.launch import last_work
from megatron_patch.runtime.process import StopRequest
from megatron_patch.tasks.base import Task, make_task
from megatron_patch.training.callbacks import Callback, check_wandb_login
from megatron_patch.training.divergence import DivergedError
from megatron_patch.training.engine import rank_memory
from megatron_patch.training.feeding import Feed
from megatron_patch.training.finishing import finish
from megatron_patch.training.fitting import describe_peak
from megatron_patch.training.own_layout import card_for, choose_layout, overflows
from megatron_patch.training.provenance import record_provenance
from megatron_patch.training.reporting import Reporter, RunLog
from megatron_patch.training.request import Request
from megatron_patch.training.resuming import Origin, newest_whole_checkpoint, open_origin
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.saving import outlook, set_exploded_aside
from megatron_patch.training.shrinking import describe_shrinking
from megatron_patch.training.start import Start, sets_budgets
from megatron_patch.training.starts import Ending
from megatron_patch.training.trainer import OUT_OF_TIME, Trainer, run_loop

logger = logging.getLogger(__name__)


def run_training(request: Request, device: str, callbacks: list[Callback], export: bool = True) -> int:
    """Returns the command's exit status. Without `export`, a complete run is left for `finish_alone`."""
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(RunLog().listening())
        try:
            return _run(request, device, callbacks, export, log, stack)
        except UserError as error:
            log.record(f"error: {error}")
            raise


def _run(
    request: Request, device: str, callbacks: list[Callback], export: bool, log: RunLog, stack: contextlib.ExitStack
) -> int:
    started_at, everyone, run_dir = time.monotonic(), long_timeout_group(), Path(request.config.run.dir)
    stop = StopRequest(signal.SIGUSR1)  # until there is work to save, the other signals end it at once
    folder = stack.enter_context(RunFolder(run_dir).held()) if everyone.rank() == 0 else None
    for warning in request.warnings if folder else ():
        logger.warning(warning)
    checkpoint, damaged = newest_whole_checkpoint(run_dir, everyone)
    with fetching_together(everyone.rank(), partial(from_all_ranks, everyone)):
        origin = open_origin(request, checkpoint)
    start, task, groups, feed, data = _open(origin, folder, device, everyone, request.layout_is_open)
    is_complete = start.is_complete(feed.samples_per_pass)
    step, stopped_by, reporter = start.state.step, 0, None

    if not (is_complete and on_first_rank(everyone, lambda: exported_step(run_dir) is not None)):
        plan = [] if is_complete else start.describe(feed.samples_per_pass, *feed.first_step_size())
        if folder and start.config.run.wandb_project:
            check_wandb_login()
        trainer = Trainer(start, task, groups, feed)
        trainer.ends_early = is_complete  # a callback may have ended an earlier start
        if folder:
            folder.begin(start, damaged, everyone.size() if request.layout_is_open else None)
            tuning = describe_tuning(task.source, trainer.engine.tuning)
            plan += trainer.notes + ([] if is_complete else describe_shrinking(task, data))
            logger.info("\n".join([f"{_beginning(start)}: {groups.layout}", tuning, *plan, *_notes(start, task)]))
            reporter = Reporter(start, trainer.total_steps, log, task.best_by, callbacks)
            stack.callback(reporter.end)
        everyone.barrier().wait()
        log.open(run_dir)
        stopped_by = _train(trainer, reporter, stop, started_at)
        step = trainer.state.step
        if device == "cuda" and step > start.state.step and (peak := describe_peak(trainer.engine)) and folder:
            logger.info(peak)
    feed.close()
    ending = Ending(step, task.best_by, has_adapter=bool(task.source.adapter and task.source.adapter.base))
    if folder and reporter and not stopped_by:
        folder.note_ending(ending)
    with last_work(everyone):
        if folder and stopped_by:
            cause = "run.time_limit_minutes" if stopped_by == OUT_OF_TIME else signal.Signals(stopped_by).name
            logger.info("Stopped by %s at step %d. The same command %s.", cause, step, outlook(run_dir))
        elif folder and reporter and not export:
            logger.info("Training ended at step %d. To export it, run: megatron-patch export %s", step, run_dir)
        elif folder:
            if finish(folder, start.config.run, ending, trained=not is_complete):
                log.open(run_dir)  # also when this start only wrote an export again
            if reporter:
                reporter.run.export = run_dir / "hf"
    return 128 + stopped_by if stopped_by in (signal.SIGTERM, signal.SIGINT) else 0


def _open(
    origin: Origin, folder: RunFolder | None, device: str, everyone: dist.ProcessGroup, layout_is_open: bool
) -> tuple[Start, Task, Groups, Feed, Data]:
    """All but the weights, so that any fault in the keys or the data shows before those load."""
    config, source, ranks = origin.config, origin.source, everyone.size()
    plan_tuning(source, config)  # for its refusals
    task = make_task(source, config)
    card = replace(card_for(config, device), memory=(rank_memory(config, device, everyone) or math.inf) / GIB)
    must_plan = layout_is_open and overflows(task, card, device, ranks)
    if not must_plan:
        plan_layout(config, source.architecture, device, ranks)  # likewise
    is_resumed = origin.kind == "resume"
    parent_run = source.location.folder.parent.parent if origin.kind == "branch" else None
    data = on_first_rank(everyone, lambda: folder.dataset(config.data, is_resumed, parent_run) if folder else None)
    assert data is not None
    if origin.kind != "resume":
        on_first_rank(everyone, lambda: warn_of_overlap(data, config.data))
    if must_plan:
        keys, reason = on_first_rank(everyone, lambda: choose_layout(task, data, card, device, ranks))
        origin = replace(origin, config=with_keys(config, keys))
        task = make_task(source, origin.config)
        if folder:
            logger.log(logging.INFO if keys else logging.WARNING, reason)
    layout = plan_layout(origin.config, source.architecture, device, ranks)
    groups = init_groups(layout, everyone, config.runtime.timeout_minutes)
    feed = Feed(task, groups, data)
    start = Start.judge(origin, task, device, feed.validates)
    run_id = on_first_rank(everyone, lambda: folder.run_id if folder else "")
    provenance = on_first_rank(everyone, lambda: record_provenance(start, data, folder) if folder else {})
    state = replace(feed.position(start), run_id=run_id, provenance=provenance)
    return replace(start, state=state), task, groups, feed, data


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
            f"optimizer keys and the model's values; the run then {outlook(run_dir)}."
        ) from None
    trainer.saver.close()
    if reporter:
        reporter.saved(trainer.saver.newly_written())
        if reporter.run.stop_reason is not None:
            logger.info("A callback ended the run at step %d: %s", trainer.state.step, reporter.run.stop_reason)
    return stopped_by


def _beginning(start: Start) -> str:
    if start.origin.kind == "new":
        return f"Training {start.state.model_path}"
    if start.origin.kind == "branch":
        return f"Branching from {start.origin.source.location.folder} at step {start.state.step}"
    return f"Resuming at step {start.state.step}"


def _notes(start: Start, task: Task) -> list[str]:
    """How the run and its export will differ from the model's folder."""
    if start.origin.kind != "new":
        return []
    files, patches = task.source.location.files, task.export_patches()
    certain = describe_changes(files, patches if sets_budgets(start.config) else without_videos(patches))
    lines = [line if line in certain else f"{line}, if a video trains" for line in describe_changes(files, patches)]
    asks_for_balance = task.source.architecture.decoder.experts and task.source.config.text_config.output_router_logits
    if asks_for_balance and not start.config.train.balance_loss:
        lines.append("note: output_router_logits in config.json adds no balance loss here. train.balance_loss does.")
    lines += filter(None, [carried_note(task.source)])
    model, named = start.config.model, task.source.named
    paths = filter(None, (start.config.lora.path, model.path, model.vision, model.language))
    with pinned(start.state.commits):
        folders = [fetch(path, weights=False) for path in paths]
    if named and named.named and not named.named.in_memory:  # an adapter's base
        folders.append(named.named.location.files)
    return lines + left_out_notes(folder for folder in folders if not is_megatron_checkpoint(model_of_run(folder)))
