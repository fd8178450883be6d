"""`train --dry-run`: what a run would do, from the checkpoint's config and a sample of the data."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_patch.checkpoint.hub import lacks_weights
from megatron_patch.checkpoint.runs import read_stamp
from megatron_patch.config.schema import Config
from megatron_patch.data.checks import check_new_run
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.listing import Listed, holds_annotations, listed_in, mixture_of
from megatron_patch.data.run_shards import can_take_over
from megatron_patch.data.temporary_shards import TemporaryShards
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.tuning.plan import describe_tuning
from megatron_patch.planning import report
from megatron_patch.planning.cards import Card
from megatron_patch.planning.choosing import Planner
from megatron_patch.planning.job import Job, with_keys
from megatron_patch.planning.keys import LAYOUT_KEYS, TRIED_KEYS
from megatron_patch.planning.memory import GIB
from megatron_patch.planning.options import Option
from megatron_patch.planning.storage import describe_storage
from megatron_patch.planning.workload import full_rows, survey
from megatron_patch.tasks.base import make_task
from megatron_patch.training.fitting import describe_recomputation
from megatron_patch.training.own_layout import card_for, choose_layout, overflows
from megatron_patch.training.request import Request
from megatron_patch.training.resuming import Origin, named_models, newest_whole_checkpoint, open_origin
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.shrinking import describe_shrinking
from megatron_patch.training.start import Start
from megatron_patch.training.starts import stamp_key
from megatron_patch.training.state import TrainingState, total_steps

SAMPLED_ROWS = 64
FIRST_ROWS = 1000  #: of each split of annotations that are not sharded yet
OTHER_LAYOUTS = 3


@dataclass(frozen=True)
class DryRun:
    text: str
    fits: bool = True


@dataclass(frozen=True)
class Sampled:
    data: Mixture
    notes: list[str]  #: on the annotations that were not read to their end
    shard_bytes: float  #: that the run has yet to write


def estimate_run(request: Request, device: str, ranks: int, named: Card | None) -> DryRun:
    """It refuses what the real start would, short of reading weights, and writes nothing into the run's folder."""
    folder, origin = open_without_weights(request)
    if origin.source.lacks_inputs:
        raise UserError(f"{origin.config.model.language} has no tokenizer. Copy its files; only `plan` does without.")
    card, chosen = card_for(origin.config, device, named), []
    task = make_task(origin.source, origin.config)
    must_plan = request.layout_is_open and overflows(task, card, device, ranks)
    if not must_plan:
        plan_layout(origin.config, origin.source.architecture, device, ranks)  # for its refusals
    with sampled_data(folder, origin) as sampled:
        data = sampled.data
        if must_plan:
            keys, line = choose_layout(task, data, card, device, ranks)
            origin, chosen = replace(origin, config=with_keys(origin.config, keys)), [line]
            task = make_task(origin.source, origin.config)
        config, source = origin.config, origin.source
        layout, run = plan_layout(config, source.architecture, device, ranks), config.run
        expects_validation = run.eval_every or run.eval_first or run.patience or run.export == "best"
        validates = bool(task.validation(data, 0, 1) or (sampled.notes and expects_validation))
        task.loader(data, 0, layout.data).close()  # for its checks of the sizes
        with closing(task.loader(data, 0, 1)) as loader:
            start = Start.judge(origin, task, device, validates)
            start, size = replace(start, state=start.position(loader)), loader.samples_per_pass
            if start.is_complete(size):
                return DryRun(f"{folder.path} is complete at step {start.state.step}, so nothing would be trained.")
            steps = [loader.next_step() for _ in range(math.ceil(SAMPLED_ROWS / config.train.global_batch_size))]
        shrinking = describe_shrinking(task, data)
        workload = survey(task, data) if device == "cuda" else full_rows(source, config, task)
    tokens = sum(task.micro_batch(batch).tokens for step in steps for batch in step.batches)
    skipped = sum(sum(step.skipped.values()) for step in steps)
    length = run_length(config, start.state, steps[0].samples / max(steps[0].rows, 1), size)
    free = {*LAYOUT_KEYS, *(key for key in TRIED_KEYS if key not in request.given)}
    planner = Planner(Job(source, config, task, workload), card, device, ranks, free)
    option, verb = planner.judge(config), {"new": "start", "resume": "resume", "branch": "branch off"}[origin.kind]
    saves = length.saves(config, option.step_seconds) if device == "cuda" else length.steps or math.inf
    lines = [
        *request.warnings,
        *chosen,
        f"Would {verb} at step {start.state.step}: {layout}; {layout.ranks} rank(s)",
        *start.describe(size, steps[0].samples, steps[0].rows),
        *sampled.notes,
        *missing_weights(origin),
        f"The next {len(steps)} step(s) have {tokens / len(steps):,.0f} tokens each, and skip {skipped} samples",
        *shrinking,
        "",
        describe_tuning(source, planner.job.tuning),
        "",
        *_describe_memory(planner, option, is_named=named is not None),
        *describe_storage(planner.job, layout.precision, saves, sampled.shard_bytes),
        *(_describe_speed(planner, option, length) if device == "cuda" else []),
    ]
    return DryRun("\n".join(lines), option.fits)


def open_without_weights(request: Request) -> tuple[RunFolder, Origin]:
    folder = RunFolder(Path(request.config.run.dir))
    return folder, open_origin(request, newest_whole_checkpoint(folder.path, None)[0], reads_weights=False)


def missing_weights(origin: Origin) -> list[str]:
    paths = named_models(origin.config) if origin.kind == "new" else []
    remedy = {origin.config.model.path: ", or model.init=random"}
    return [
        f"note: {path} holds no weights yet. `train` needs them{remedy.get(path, '')}."
        for path in filter(lacks_weights, paths)
    ]


@contextmanager
def sampled_data(folder: RunFolder, origin: Origin) -> Iterator[Sampled]:
    """The run's shards, or for the time of the block, those of the annotations' first rows."""
    keys, resumes, shard_bytes = origin.config.data, origin.kind == "resume", 0.0
    entries = listed_in(keys)
    if not resumes:
        check_new_run(entries)
    with TemporaryShards(FIRST_ROWS, to_train=True) as shards, TemporaryDirectory() as scratch:
        shard = partial(folder.remade, scratch=Path(scratch)) if resumes else shards.member

        def member(listed: Listed) -> Member:
            nonlocal shard_bytes
            if there := _already_there(listed, folder, origin):
                return there
            made = shard(listed)
            if holds_annotations(listed.address):
                shard_bytes += made.estimated_scale * sum(file.stat().st_size for file in Path(made.path).rglob("*"))
            return made

        data = replace(mixture_of(entries, member), stated_splits=folder.stated_splits(resumes))
        notes = [
            f"Only the first {FIRST_ROWS:,} rows of {name} were read, so its size is an estimate" for name in shards.cut
        ]
        yield Sampled(data, notes, shard_bytes)


def run_length(config: Config, state: TrainingState, samples_per_row: float, samples_per_pass: int) -> report.Length:
    """From `state` on. Without data, `samples_per_pass` is 0."""
    if not samples_per_pass:
        return report.Length(config.train.steps and max(config.train.steps - state.step, 1))
    samples = round(samples_per_row * config.train.global_batch_size)
    first = min(samples, samples_per_pass)
    rows = max(1, round(first / (samples_per_row or 1)))
    later = replace(state, step=state.step + 1, samples=state.samples + first, rows=state.rows + rows)
    steps = max(total_steps(config.train, later, samples_per_pass) - state.step, 1)
    return report.Length(
        steps, config.train.epochs or (steps * samples / samples_per_pass if config.train.steps else 1)
    )


def _already_there(listed: Listed, folder: RunFolder, origin: Origin) -> Member | None:
    """A branch would take over its origin's shards, if those are up to date."""
    if origin.kind == "branch":
        parent = origin.source.location.folder.parent.parent
        if can_take_over(listed, parent / listed.folder, (read_stamp(parent) or {}).get(stamp_key(listed.folder))):
            return listed.member(str(parent / listed.folder))
    return folder.current(listed, resuming=origin.kind == "resume")


def _describe_memory(planner: Planner, option: Option, is_named: bool) -> list[str]:
    job, card, layout = planner.job, planner.card, option.layout
    parameters = [job.memory.rank(layout, rank, None).parameters for rank in range(layout.pipeline)]
    lines = [
        f"A micro-batch can have {job.dearest(job.config).tokens:,} tokens. Each rank's estimated GiB for that one:",
        *report.memory_by_rank(option, parameters),
    ]
    if card.memory < math.inf:
        need = f"The fullest rank needs {option.peak.needed / GIB:.2f} GiB, which with a margin"
        whose = card.name if is_named else f"{card.name}; --gpu names another"
        room = f"{card.memory:.4g} ({'runtime.memory_gib' if job.config.runtime.memory_gib else whose})"
        advice = "`megatron-patch plan` says what would."
        lines.append(f"{need} fits into {room}." if option.fits else f"{need} DOES NOT FIT into {room}. {advice}")
    if layout.device == "cpu" and job.config.runtime.device == "auto":
        lines.append("All this is for THIS MACHINE'S CPU. For GPUs, add their name and number: --gpu H100 --nproc 8")
    return [*lines, f"{describe_recomputation(job.config, option.recomputed)}."]


def _describe_speed(planner: Planner, option: Option, length: report.Length) -> list[str]:
    lines = ["", f"On {planner.ranks} x {planner.card}."]
    lines += [report.describe_time(planner, option, length)] if option.fits else []
    if others := planner.fastest(OTHER_LAYOUTS):
        lines += [
            "The fastest layouts that fit:",
            *report.describe_options(planner, others, length),
            "",
        ]
    return [*lines, report.ESTIMATES]
