"""What a checkpoint stores about its run, and the length and learning rate that follow from those counts."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.checkpoint.runs import RECIPE
from megatron_patch.config.parse import installed_keys, read_keys, read_recipe
from megatron_patch.config.schema import OptimizerConfig, TrainConfig
from megatron_patch.errors import UserError

#: How a run that does not store the key was trained. Its packs must come out the same when it resumes.
_BEFORE_THE_KEY = {"data.keep_whitespace": True}


@dataclass(frozen=True)
class TrainingState:
    """Stored as JSON in the manifest. The schedule and the random state follow from the step."""

    model_path: str  #: what the run started from
    fingerprint: str | None = None  #: of that model's weights
    model: str | None = None  #: in place of that, formats 1 and 2 have a `sampled_identity`
    commits: dict[str, str] = field(default_factory=dict)  #: of each hub id that it started from
    run_id: str | None = None
    keys: dict[str, Any] = field(default_factory=dict)  #: resolved, as they were in force at this step
    step: int = 0
    samples: int = 0  #: consumed, skipped ones included
    rows: int = 0  #: that those samples made
    skipped: int = 0
    skipped_reasons: dict[str, int] = field(default_factory=dict)
    updates: int = 0  #: steps that changed the weights
    streams: dict[str, str] = field(default_factory=dict)  #: each stream's position
    metrics: dict[str, Any] = field(default_factory=dict)  #: this step's loss and evaluation, for a model card
    provenance: dict[str, Any] = field(default_factory=dict)  #: the base and the data, for the same
    has_seen_video: bool = False
    counts: dict[str, int] = field(default_factory=dict)  #: the sum of the trained pieces' own
    ends_epoch: bool = False
    exploded: bool = False  #: its loss is finite, but far beyond any working model's
    only_as_best: bool = False  #: no schedule asked for this save


def read_state(checkpoint: Path) -> TrainingState:
    stored = Manifest.read(checkpoint).training
    if stored is None:
        raise UserError(f"{checkpoint} holds only weights. Give it as model.path, with a new run.dir.")
    if "keys" in stored:
        return replace(TrainingState(**stored), keys=_BEFORE_THE_KEY | installed_keys(stored["keys"]))
    # Formats 1 and 2 hold only the keys that a resume may not change, as text. The others are in the run's recipe.
    settings, recipe = stored.pop("settings"), checkpoint.parent.parent / RECIPE
    settings.pop("model.new_tokens", None)  # the text may not tell where a token ends, and the model has them anyway
    keys = read_recipe(recipe, of_a_run=True) if recipe.exists() else {}
    keys |= read_keys([f"{key}={value}" for key, value in installed_keys(settings).items()])
    keys = _BEFORE_THE_KEY | {"train.fill_last_step": True} | keys
    state = TrainingState(**stored, keys=keys, has_seen_video=True)
    return replace(state, rows=state.step * keys.get("train.global_batch_size", 8))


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
