"""What a checkpoint stores about its run."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.checkpoint.runs import RECIPE
from megatron_patch.config.parse import installed_keys, read_keys, read_recipe
from megatron_patch.errors import UserError


@dataclass(frozen=True)
class TrainingState:
    """Stored as JSON in the manifest. The schedule and the random state follow from the step."""

    model_path: str  #: what the run started from
    fingerprint: str | None = None  #: of that model's weights
    model: str | None = None  #: in place of that, formats 1 and 2 have a `sampled_identity`
    run_id: str | None = None
    keys: dict[str, Any] = field(default_factory=dict)  #: resolved, as they were in force at this step
    step: int = 0
    samples: int = 0  #: consumed, skipped ones included
    rows: int = 0  #: that those samples made
    skipped: int = 0
    skipped_reasons: dict[str, int] = field(default_factory=dict)
    updates: int = 0  #: steps that changed the weights
    streams: dict[str, str] = field(default_factory=dict)  #: each stream's position
    metrics: dict[str, float | None] = field(default_factory=dict)  #: this step's losses so far, for a model card
    has_seen_video: bool = False
    ends_epoch: bool = False
    exploded: bool = False  #: its loss is finite, but far beyond any working model's
    only_as_best: bool = False  #: no schedule asked for this save


def read_state(checkpoint: Path) -> TrainingState:
    stored = Manifest.read(checkpoint).training
    if stored is None:
        raise UserError(f"{checkpoint} holds only weights. Give it as model.path, with a new run.dir.")
    if "keys" in stored:
        return replace(TrainingState(**stored), keys=installed_keys(stored["keys"]))
    # Formats 1 and 2 hold only the keys that a resume may not change, as text. The others are in the run's recipe.
    settings, recipe = stored.pop("settings"), checkpoint.parent.parent / RECIPE
    settings.pop("model.new_tokens", None)  # the text may not tell where a token ends, and the model has them anyway
    keys = read_recipe(recipe, of_a_run=True) if recipe.exists() else {}
    keys |= read_keys([f"{key}={value}" for key, value in installed_keys(settings).items()])
    state = TrainingState(**stored, keys={"train.fill_last_step": True} | keys, has_seen_video=True)
    return replace(state, rows=state.step * keys.get("train.global_batch_size", 8))
