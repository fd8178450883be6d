"""`train --dry-run`: what a run would do, from the checkpoint's config and a sample of the data."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.config.schema import Config
from megatron_patch.data.shards.write import as_dataset
from megatron_patch.models.common.architecture import StackShape
from megatron_patch.models.common.head import KEPT_BYTES
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import Tuning, describe_tuning, plan_tuning
from megatron_patch.models.tuning.selection import EMBEDDING_KEY, part_of
from megatron_patch.runtime.layout import Layout, stage_ranges
from megatron_patch.tasks.base import MicroBatch, Task
from megatron_patch.training.request import Request
from megatron_patch.training.resuming import newest_whole_checkpoint, open_origin
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.start import Start

SAMPLED_ROWS = 64
GIB = 2**30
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
    path = folder.shards(config.data, resuming=bool(checkpoint)) or str(config.data.path)
    with as_dataset(path, config.data.val_fraction) as data:
        task.loader(data, 0, layout.data).close()  # for its checks of the sizes
        with closing(task.loader(data, 0, 1)) as loader:
            start = Start.judge(origin, task, device, validates=bool(task.validation(data, 0, 1)))
            start, size = replace(start, state=start.position(loader)), loader.samples_per_pass
            if start.is_complete(size):
                return f"{folder.path} is complete at step {start.state.step}, so nothing would be trained."
            steps = [loader.next_step() for _ in range(math.ceil(SAMPLED_ROWS / config.train.global_batch_size))]
    micro_batches = [task.micro_batch(batch) for step in steps for batch in step.batches]
    largest = max(micro_batches, key=lambda each: each.flops)
    tokens, skipped = sum(each.tokens for each in micro_batches), sum(sum(step.skipped.values()) for step in steps)
    count = math.ceil(max(len(step.batches) for step in steps) / layout.data)
    verb = {"new": "start", "resume": "resume", "branch": "branch off"}[origin.kind]
    lines = [
        f"Would {verb} at step {start.state.step}: {layout}; {layout.ranks} rank(s)",
        *start.describe(size, steps[0].samples, steps[0].rows),
        f"The next {len(steps)} step(s) have {tokens / len(steps):,.0f} tokens each, and skip {skipped} samples",
        "",
        describe_tuning(source, tuning),
        "",
        f"Each rank's estimated memory in GiB, for the largest micro-batch seen ({largest.tokens:,} tokens):",
        f"{'ranks':>12} {'parameters':>14} " + " ".join(f"{name:>11}" for name in (*MEMORY_KINDS, "total")),
    ]
    stages = range(layout.pipeline)
    lines += [_rank_line(source, tuning, layout, rank, largest, count) for rank in stages]
    if (most := task.most_tokens) and most > largest.tokens:
        rows, scale = config.train.global_batch_size // layout.data, most / largest.tokens
        worst = max(sum(_rank_bytes(source, tuning, layout, rank, largest, rows, scale)) for rank in stages)
        lines.append(f"A micro-batch can have {most:,} tokens. The fullest rank then needs {worst / GIB:.2f} GiB.")
    return "\n".join(lines)


def rank_parameters(source: ModelSource, layout: Layout, pipeline_rank: int, tuning: Tuning) -> dict[str, int]:
    """The entries of each Megatron tensor that one rank of a pipeline stage holds."""
    ranges = stage_ranges(layout.stage_layers)
    held = {}
    for rule in source.mapping.rules:
        if layer := re.match(r"decoder\.layers\.(\d+)\.", rule.key):
            stages = {stage for stage, layers in enumerate(ranges) if int(layer[1]) in layers}
        elif rule.key == EMBEDDING_KEY:
            stages = {0, len(ranges) - 1} if source.architecture.decoder.tied else {0}
        else:
            stages = {0 if rule.key.startswith(("tower.", "embedding.")) else len(ranges) - 1}
        if pipeline_rank in {stage % layout.pipeline for stage in stages}:
            held[rule.key] = math.prod(rule.shape) // (layout.tensor if _is_sharded(rule, layout) else 1)
    return held | {rule.key: math.prod(rule.shape) for rule, host in tuning.added.values() if host.key in held}


def _is_sharded(rule: Rule, layout: Layout) -> bool:
    if rule.key.startswith("tower.") and layout.replicated_tower:
        return False
    return bool(re.search(r"linear_(qkv|fc1)\.|linear_(proj|fc2)\.weight|word_embeddings|^output_layer", rule.key))


def _rank_bytes(
    source: ModelSource, tuning: Tuning, layout: Layout, rank: int, largest: MicroBatch, count: int, scale: float = 1
) -> list[float]:
    """Of each of the `MEMORY_KINDS`, with `count` micro-batches of `scale` times `largest`."""
    held = rank_parameters(source, layout, rank, tuning)
    trained = sum(entries for key, entries in held.items() if key in tuning.rates)
    width = 2 if layout.precision == "bf16" else 4
    states = 3 if layout.precision == "bf16" else 2  # two moments, and in bf16 a master copy
    values = scale * _kept_values(source, tuning, layout, rank, largest) * min(layout.pipeline - rank, count)
    logits = 4 * scale * largest.labelled * source.architecture.decoder.vocab / (layout.tensor * layout.context)
    head = min(logits, KEPT_BYTES) if rank == layout.pipeline - 1 else 0
    return [
        width * sum(held.values()),
        4 * trained,
        4 * states * trained / (layout.data * layout.context),
        width * values / layout.context + head,
    ]


def _rank_line(source: ModelSource, tuning: Tuning, layout: Layout, rank: int, largest: MicroBatch, count: int) -> str:
    held = rank_parameters(source, layout, rank, tuning)
    sizes = _rank_bytes(source, tuning, layout, rank, largest, count)
    size = layout.ranks // layout.pipeline
    ranks = f"{rank * size}-{(rank + 1) * size - 1}" if size > 1 else str(rank)
    columns = (f"{value / GIB:>11.2f}" for value in (*sizes, sum(sizes)))
    return f"{ranks:>12} {sum(held.values()):>14,} {' '.join(columns)}"


def _kept_values(source: ModelSource, tuning: Tuning, layout: Layout, rank: int, largest: MicroBatch) -> float:
    decoder, tower = source.architecture.decoder, source.architecture.tower
    layers = [layer for stage in stage_ranges(layout.stage_layers)[rank :: layout.pipeline] for layer in stage]
    values = largest.tokens * _saved_per_token(decoder, layers, layout, layout.tensor)
    values += largest.kept_values if rank == 0 else 0
    if rank == 0 and any(part_of(tuning.host(key), source.mapping) == "tower" for key in tuning.rates):
        patches = sum(len(tensor) for tensor in largest.pixels.values())
        shards = 1 if layout.replicated_tower else layout.tensor
        own_patches = patches * shards / layout.tensor
        values += own_patches * _saved_per_token(tower, range(tower.layers), layout, shards)
    return values


def _saved_per_token(shape: StackShape, layers: Iterable[int], layout: Layout, shards: int) -> float:
    """The values that these layers of a stack keep for the backward pass."""
    stream, selective = shape.hidden / (shards if layout.sequence else 1), layout.recompute == "selective"
    saved = []
    for layer in layers:
        inner = sum(sublayer.saved_values(shape, selective) for sublayer in shape.layer_kinds[layer].sublayers)
        saved.append(4 * stream + inner / shards)
    if layout.recompute == "full":  # each layer's input, and the one layer that is being computed again
        return len(saved) * stream + max(saved, default=0)
    return sum(saved)
