"""A run's length and learning rate. Both follow from counts, so the schedule has no state to save."""

import math
from fractions import Fraction

from megatron_patch.config.schema import OptimizerConfig, TrainConfig
from megatron_patch.training.state import TrainingState


def total_steps(config: TrainConfig, state: TrainingState, samples_per_pass: int) -> int:
    """In epochs it is an estimate from the samples per row so far, which is exact while each row is one sample."""
    if config.steps is not None:
        return config.steps
    remaining = max(1, math.ceil((config.epochs or 1.0) * samples_per_pass - 1e-6)) - state.samples
    if remaining <= 0:
        return state.step
    rows_per_sample = Fraction(state.rows, state.samples) if state.rows and state.samples else Fraction(1)

    def steps_for(samples: int) -> int:
        return math.ceil(samples * rows_per_sample / config.global_batch_size)

    if config.fill_last_step:
        return state.step + steps_for(remaining)
    in_this_pass = min(remaining, samples_per_pass - state.samples % samples_per_pass)
    whole_passes, rest = divmod(remaining - in_this_pass, samples_per_pass)
    return state.step + steps_for(in_this_pass) + whole_passes * steps_for(samples_per_pass) + steps_for(rest)


def phases(config: OptimizerConfig, total_steps: int) -> tuple[int, int]:
    """The steps of the warm-up, and of the final decay of `wsd`."""
    warmup, decay = config.warmup_steps or 0, config.decay_steps or 0
    return int(warmup * total_steps if warmup < 1 else warmup), int(decay * total_steps if decay < 1 else decay)


def learning_rate(config: OptimizerConfig, step: int, total_steps: int) -> float:
    """For resolved keys. `step` counts from 1. Neither the first step nor the last has a rate of zero."""
    assert config.lr is not None
    warmup, decay = phases(config, total_steps)
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "constant":
        return config.lr
    stable_until = max(warmup, total_steps - decay) if config.schedule == "wsd" else warmup
    if step <= stable_until:
        return config.lr
    decayed = (step - 1 - stable_until) / (total_steps - stable_until)
    left = (1 + math.cos(math.pi * decayed)) / 2 if config.schedule == "cosine" else 1 - decayed
    return config.min_lr + (config.lr - config.min_lr) * left
