"""`train --dry-run`: what a run would do, from the checkpoint's config and a sample of the data."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

from megatron_patch.checkpoint.huggingface import is_hub_id
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.config.schema import Config
from megatron_patch.data.annotations import as_dataset
from megatron_patch.models.common.architecture import StackShape
from megatron_patch.models.common.head import KEPT_BYTES
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.models.source import ModelSource
from megatron_patch.models.start import open_start
from megatron_patch.models.tuning.plan import Tuning, describe_tuning, plan_tuning
from megatron_patch.models.tuning.selection import EMBEDDING_KEY, part_of
from megatron_patch.runtime.layout import Layout
from megatron_patch.tasks.base import MicroBatch, Task

SAMPLED_ROWS = 64
GIB = 2**30


def forecast(config: Config, device: str, ranks: int, make_task: Callable[[ModelSource, Config], Task]) -> str:
    if config.model.path and is_hub_id(config.model.path):  # its weights are not downloaded
        config = replace(config, model=replace(config.model, init="random"))
    source = open_start(config)
    layout = plan_layout(config, source.architecture, device, ranks)
    tuning = plan_tuning(source, config)
    task = make_task(source, config)
    with as_dataset(str(config.data.path), config.data.val_fraction) as data:
        task.loader(data, 0, layout.data).close()  # for its checks of the sizes
        loader = task.loader(data, 0, 1)
        steps = math.ceil(SAMPLED_ROWS / config.train.global_batch_size)
        samples, skipped, largest, tokens = 0, 0, task.micro_batch(None), 0
        for _ in range(steps):
            step = loader.next_step()
            samples, skipped = samples + step.samples, skipped + sum(step.skipped.values())
            micro_batches = [task.micro_batch(batch) for batch in step.batches]
            tokens += sum(each.tokens for each in micro_batches)
            largest = max(largest, *micro_batches, key=lambda each: each.flops)
        loader.close()
    per_epoch = loader.samples_per_pass * steps / max(samples, 1)
    total = config.train.steps or math.ceil((config.train.epochs or 1) * per_epoch)
    lines = [
        f"Layout   {layout}; {layout.ranks} rank(s)",
        f"Data     {loader.samples_per_pass:,} training samples in {loader.streams} streams",
        f"         {samples / steps:,.1f} samples and {tokens / steps:,.0f} tokens per step, from the first "
        f"{steps * config.train.global_batch_size} rows, which skipped {skipped} samples",
        f"Steps    {per_epoch:,.1f} per epoch, {total:,} in all",
        "",
        describe_tuning(source, tuning),
        "",
        f"Each rank's estimated memory in GiB, for the largest micro-batch seen ({largest.tokens:,} tokens):",
        f"{'ranks':>12} {'parameters':>14} {'weights':>8} {'gradients':>10} {'optimizer':>10} {'activations':>12} "
        f"{'total':>7}",
    ]
    lines += [_rank_line(config, source, tuning, layout, rank, largest) for rank in range(layout.pipeline)]
    return "\n".join(lines)


def rank_parameters(
    source: ModelSource, layout: Layout, pipeline_rank: int, tuning: Tuning | None = None
) -> dict[str, int]:
    """The entries of each Megatron tensor that one rank of a pipeline stage holds."""
    ends = [sum(layout.stage_layers[: stage + 1]) for stage in range(len(layout.stage_layers))]
    held = {}
    for rule in source.mapping.rules:
        if layer := re.match(r"decoder\.layers\.(\d+)\.", rule.key):
            stages = {next(stage for stage, end in enumerate(ends) if int(layer[1]) < end)}
        elif rule.key == EMBEDDING_KEY:
            stages = {0, len(ends) - 1} if source.architecture.decoder.tied else {0}
        else:
            stages = {0 if rule.key.startswith(("tower.", "embedding.")) else len(ends) - 1}
        if pipeline_rank in {stage % layout.pipeline for stage in stages}:
            held[rule.key] = math.prod(rule.shape) // (layout.tensor if _is_sharded(rule, layout) else 1)
    added = tuning.added.values() if tuning else ()
    return held | {rule.key: math.prod(rule.shape) for rule, host in added if host.key in held}


def _is_sharded(rule: Rule, layout: Layout) -> bool:
    if rule.key.startswith("tower.") and layout.replicated_tower:
        return False
    return bool(re.search(r"linear_(qkv|fc1)\.|linear_(proj|fc2)\.weight|word_embeddings|^output_layer", rule.key))


def _rank_line(
    config: Config, source: ModelSource, tuning: Tuning, layout: Layout, rank: int, largest: MicroBatch
) -> str:
    held = rank_parameters(source, layout, rank, tuning)
    trained = sum(count for key, count in held.items() if key in tuning.rates)
    width = 2 if layout.precision == "bf16" else 4
    states = 3 if layout.precision == "bf16" else 2  # two moments, and in bf16 a master copy
    sizes = [
        width * sum(held.values()),
        4 * trained,
        4 * states * trained / (layout.data * layout.context),
        _activation_bytes(config, source, tuning, layout, rank, largest, width),
    ]
    size = layout.ranks // layout.pipeline
    ranks = f"{rank * size}-{(rank + 1) * size - 1}" if size > 1 else str(rank)
    columns = (
        f"{value / GIB:>{room}.2f}" for value, room in zip([*sizes, sum(sizes)], (8, 10, 10, 12, 7), strict=True)
    )
    return f"{ranks:>12} {sum(held.values()):>14,} {' '.join(columns)}"


def _activation_bytes(
    config: Config, source: ModelSource, tuning: Tuning, layout: Layout, rank: int, largest: MicroBatch, width: int
) -> float:
    decoder, tower = source.architecture.decoder, source.architecture.tower
    layers = sum(layout.stage_layers[rank :: layout.pipeline])
    values = largest.tokens * _saved_per_token(decoder, layers, layout, layout.tensor)
    values += largest.kept_values if rank == 0 else 0
    if rank == 0 and any(part_of(tuning.host(key), source.mapping) == "tower" for key in tuning.rates):
        patches = sum(len(tensor) for tensor in largest.pixels.values())
        if layout.replicated_tower:
            values += patches / layout.tensor * _saved_per_token(tower, tower.layers, layout, 1)
        else:
            values += patches * _saved_per_token(tower, tower.layers, layout, layout.tensor)
    micro_batches = config.train.global_batch_size // (config.train.micro_batch_size * layout.data)
    in_flight = min(layout.pipeline - rank, micro_batches)
    logits = 4 * largest.labelled * decoder.vocab / (layout.tensor * layout.context)
    head = min(logits, KEPT_BYTES) if rank == layout.pipeline - 1 else 0
    return width * values * in_flight / layout.context + head


def _saved_per_token(shape: StackShape, layers: int, layout: Layout, shards: int) -> float:
    """The values that a stack keeps for its backward pass."""
    stream = shape.hidden / (shards if layout.sequence else 1)
    attention = (3 * shape.heads + 3 * shape.kv_heads) * shape.head_dim / shards
    mlp = (5 if shape.gated else 2) * shape.ffn / shards
    whole_layer = 4 * stream + attention + mlp
    if layout.recompute == "full":
        return layers * stream + whole_layer
    return layers * (whole_layer - (mlp if layout.recompute == "selective" and not shape.bias else 0))
