"""`train --dry-run`: what a run would do, from the checkpoint's config and a sample of the data."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_patch.checkpoint.runs import read_stamp
from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.mixture import Member
from megatron_patch.data.listing import Listed, TemporaryShards, check_new_run, mixture_of
from megatron_patch.data.run_shards import can_take_over
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import describe_tuning, plan_tuning
from megatron_patch.planning.memory import GIB, ModelMemory, RankMemory, Recomputed
from megatron_patch.planning.sizes import Sizes
from megatron_patch.tasks.base import Task
from megatron_patch.training.fitting import describe_recomputation, most_micro_batches
from megatron_patch.training.request import Request
from megatron_patch.training.resuming import Origin, newest_whole_checkpoint, open_origin
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.shrinking import describe_shrinking
from megatron_patch.training.start import Start
from megatron_patch.training.starts import stamp_key

SAMPLED_ROWS = 64
FIRST_ROWS = 1000  #: of each split of annotations that are not sharded yet
USUAL_GPU_GIB = 78.5  #: what an H100 of 80 GB has free
MEMORY_KINDS = ("weights", "gradients", "optimizer", "activations")


def estimate_run(request: Request, device: str, ranks: int, make_task: Callable[[ModelSource, Config], Task]) -> str:
    """It refuses what the real start would, short of reading weights, and writes nothing into the run's folder."""
    folder = RunFolder(Path(request.config.run.dir))
    checkpoint, _ = newest_whole_checkpoint(folder.path, None)
    origin = open_origin(request, checkpoint, reads_weights=False)
    config, source = origin.config, origin.source
    layout = plan_layout(config, source.architecture, device, ranks)
    tuning = plan_tuning(source, config)
    task = make_task(source, config)
    if not checkpoint:
        check_new_run(config.data)
    with TemporaryShards(FIRST_ROWS, to_train=True) as shards, TemporaryDirectory() as scratch:
        shard = partial(folder.remade, scratch=Path(scratch)) if checkpoint else shards.member
        data = mixture_of(config.data, lambda listed: _already_there(listed, folder, origin) or shard(listed))
        data = replace(data, stated_splits=folder.stated_splits(bool(checkpoint)))
        run = config.run
        expects_validation = run.eval_every or run.eval_first or run.patience or run.export == "best"
        validates = bool(task.validation(data, 0, 1) or (shards.cut and expects_validation))
        task.loader(data, 0, layout.data).close()  # for its checks of the sizes
        with closing(task.loader(data, 0, 1)) as loader:
            start = Start.judge(origin, task, device, validates)
            start, size = replace(start, state=start.position(loader)), loader.samples_per_pass
            if start.is_complete(size):
                return f"{folder.path} is complete at step {start.state.step}, so nothing would be trained."
            steps = [loader.next_step() for _ in range(math.ceil(SAMPLED_ROWS / config.train.global_batch_size))]
        shrinking = describe_shrinking(task, data)
    micro_batches = [task.micro_batch(batch) for step in steps for batch in step.batches]
    largest = max(micro_batches, key=lambda each: each.flops)
    tokens, skipped = sum(each.tokens for each in micro_batches), sum(sum(step.skipped.values()) for step in steps)
    count = math.ceil(max(len(step.batches) for step in steps) / layout.data)
    verb = {"new": "start", "resume": "resume", "branch": "branch off"}[origin.kind]
    lines = [
        *request.warnings,
        f"Would {verb} at step {start.state.step}: {layout}; {layout.ranks} rank(s)",
        *start.describe(size, steps[0].samples, steps[0].rows),
        *(f"Only the first {FIRST_ROWS:,} rows of {name} were read, so its size is an estimate" for name in shards.cut),
        f"The next {len(steps)} step(s) have {tokens / len(steps):,.0f} tokens each, and skip {skipped} samples",
        *shrinking,
        "",
        describe_tuning(source, tuning),
        "",
        f"Each rank's estimated memory in GiB, for the largest micro-batch seen ({largest.tokens:,} tokens):",
        f"{'ranks':>12} {'parameters':>14} " + " ".join(f"{name:>11}" for name in (*MEMORY_KINDS, "total")),
    ]
    gib = config.runtime.memory_gib or (USUAL_GPU_GIB if device == "cuda" else None)
    model = ModelMemory(source, tuning)
    memories = [model.rank(layout, rank, gib and gib * GIB) for rank in range(layout.pipeline)]
    lines += [_rank_line(memory, Sizes.of(largest), count) for memory in memories]
    if dearest := task.dearest_micro_batch():
        lines += _dearest_lines(config, memories, Sizes.of(dearest))
    return "\n".join(lines)


def _already_there(listed: Listed, folder: RunFolder, origin: Origin) -> Member | None:
    """A branch would take over its origin's shards, if those are up to date."""
    if origin.kind == "branch":
        parent = origin.source.location.folder.parent.parent
        if can_take_over(listed, parent / listed.folder, (read_stamp(parent) or {}).get(stamp_key(listed.folder))):
            return listed.member(str(parent / listed.folder))
    return folder.current(listed, resuming=origin.kind == "resume")


def _rank_line(memory: RankMemory, micro_batch: Sizes, count: int) -> str:
    activations = memory.peak(micro_batch, memory.recomputed(micro_batch, count), count).tensors - memory.state
    sizes = memory.weights, memory.gradients, memory.optimizer, activations
    rank, size = memory.rank, memory.layout.ranks // memory.layout.pipeline
    ranks = f"{rank * size}-{(rank + 1) * size - 1}" if size > 1 else str(rank)
    columns = (f"{value / GIB:>11.2f}" for value in (*sizes, sum(sizes)))
    return f"{ranks:>12} {memory.parameters:>14,} {' '.join(columns)}"


def _dearest_lines(config: Config, memories: list[RankMemory], dearest: Sizes) -> list[str]:
    count = most_micro_batches(config, memories[0].layout.data)
    chosen = {memory: memory.recomputed(dearest, count) for memory in memories}
    peaks = [memory.peak(dearest, each, count) for memory, each in chosen.items()]
    worst = max(peak.tensors for peak in peaks)
    line = f"A micro-batch can have {dearest.tokens:,} tokens. The fullest rank then needs {worst / GIB:.2f} GiB"
    if total := memories[0].total:
        verdict = "fits" if all(peak.fits for peak in peaks) else "DOES NOT FIT"
        line += f", which with a margin {verdict} into {total / GIB:.1f} (runtime.memory_gib)"
    most = Recomputed(max(each.decoder for each in chosen.values()), chosen[memories[0]].tower)
    return [f"{line}.", f"{describe_recomputation(config, most)}."]
