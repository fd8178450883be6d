"""Whether a run fits its GPUs: tried at the start on the dearest micro-batch, and explained if it does not."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.common.attention import to_device
from megatron_patch.planning.job import most_micro_batches
from megatron_patch.planning.memory import GIB, Recomputed
from megatron_patch.planning.sizes import Sizes
from megatron_patch.runtime.groups import from_all_ranks
from megatron_patch.training.engine import Engine
from megatron_patch.training.optimizer import Optimizer


def try_dearest_step(engine: Engine, optimizer: Optimizer) -> list[str]:
    """Call it once the moments exist. It changes no weight, and returns lines to print; none if memory has no limit."""
    groups, layout, config = engine.groups, engine.groups.layout, engine.task.config
    if engine.memory.total is None or (dearest := engine.task.dearest_micro_batch()) is None:
        return []
    pixels = dearest.pixels if groups.megatron.pp.rank() == 0 else {}
    dearest = replace(dearest, pixels={name: to_device(each, groups.device) for name, each in pixels.items()})
    count = min(most_micro_batches(config, layout.data), engine.memory.filling_count)
    when = f"on the dearest micro-batch that the keys allow, of {dearest.tokens:,} tokens"
    with explaining_memory(config, when), _routing_at_random(engine):
        engine.forward_backward([dearest] * count)
    optimizer.discard_gradient()
    peak = 0
    if layout.device == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()  # the metrics give that of real steps
    own = engine.memory.recomputed(sizes := Sizes.of(dearest), count)
    estimate = engine.memory.peak(sizes, own, count).tensors
    ranks = from_all_ranks(groups.everyone, (own.decoder, own.tower, estimate / GIB, peak / GIB))
    decoder, tower, estimate, peak = map(max, zip(*ranks, strict=True))
    engine.estimated_peak = estimate * GIB
    measured = f" and took {peak:.1f}" if peak else ""
    size = f"The dearest micro-batch ({dearest.tokens:,} tokens) was estimated at {estimate:.1f} GiB{measured}"
    return [f"{size}, of {engine.memory.total / GIB:.1f}", describe_recomputation(config, Recomputed(decoder, tower))]


def describe_peak(engine: Engine) -> str | None:
    """Of the steps that a GPU has taken since the trial. All ranks call it."""
    if engine.estimated_peak is None:
        return None
    measured = max(from_all_ranks(engine.groups.everyone, torch.cuda.max_memory_allocated()))
    return (
        f"The fullest GPU's tensors took {measured / GIB:.1f} GiB at their peak. "
        f"The estimate for the dearest micro-batch was {engine.estimated_peak / GIB:.1f}."
    )


@contextlib.contextmanager
def _routing_at_random(engine: Engine) -> Iterator[None]:
    """A made-up micro-batch's tokens are all alike, and would all go to the experts of a few ranks."""
    for stage in engine.stages:
        stage.config.moe_router_force_load_balancing = True
    yield
    for stage in engine.stages:
        stage.config.moe_router_force_load_balancing = False


def describe_recomputation(config: Config, dearest: Recomputed) -> str:
    train = config.train
    mlps = ", and the decoder's MLPs" if train.recompute == "selective" else ""
    if not (dearest.decoder or dearest.tower or mlps):
        return "Nothing is recomputed"
    is_chosen = "auto" in (train.recompute, train.tower_recomputation)
    return f"Recomputing {dearest}{mlps}" + ("; lighter micro-batches only what they need" if is_chosen else "")


@contextlib.contextmanager
def explaining_memory(config: Config, when: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        train, remedies = config.train, []
        if (train.recompute, train.tower_recomputation) != ("full", "full"):
            remedies.append("set train.recompute=full train.recompute_tower=full")
        if (train.micro_batch_size or 1) > 1:
            remedies.append(f"lower train.micro_batch_size={train.micro_batch_size}")
        remedies.append(f"lower data.seq_length={config.data.seq_length}")
        remedies.append("use more GPUs, with parallel.tensor, .pipeline or .expert for a large model")
        raise UserError(
            f"The GPU ran out of memory {when}. You can {'; '.join(remedies)}; or train less, with lora.rank or "
            "model.freeze. `megatron-patch plan` shows what takes the memory, and the layouts that fit."
        ) from None
