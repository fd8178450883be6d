"""A run's length and learning rate. Both follow from counts, so the schedule has no state to save."""

import math

from megatron_patch.config.schema import OptimizerConfig, TrainConfig

DEFAULT_WARMUP_SHARE = 0.03


def total_steps(config: TrainConfig, step: int, samples: int, samples_per_pass: int) -> int:
    """After `step` steps that took `samples`. In epochs it is an estimate from that pace, exact without packing."""
    if config.steps is not None:
        return config.steps
    remaining = max(1, math.ceil((config.epochs or 1.0) * samples_per_pass - 1e-6)) - samples
    if remaining <= 0:
        return step
    return step + math.ceil(remaining / (samples / step if samples else config.global_batch_size))


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """`step` counts from 1. Neither the first step nor the last has a rate of zero."""
    warmup = int(DEFAULT_WARMUP_SHARE * total_steps) if config.warmup_steps is None else config.warmup_steps
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "constant":
        return config.lr
    decayed = (step - 1 - warmup) / (total_steps - warmup)
    left = 1 - decayed if config.schedule == "linear" else (1 + math.cos(math.pi * decayed)) / 2
    return config.min_lr + (config.lr - config.min_lr) * left
