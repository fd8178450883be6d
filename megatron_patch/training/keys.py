"""Resolving a run's keys, and judging which of them can take effect at this start."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from megatron_patch.config.data import TILE_KEYS
from megatron_patch.config.schema import DECAY_SHARE, TASK_SECTIONS, WARMUP_SHARE, Config
from megatron_patch.errors import UserError
from megatron_patch.tasks.base import Task
from megatron_patch.training.schedule import phases

#: The checkpoint holds what these made, so null is as good as the stored value.
_OF_THE_FIRST_START = (
    *(f"model.{key}" for key in ("new_tokens", "vision", "language", "projector", "image_size", "select_layer")),
    "lora.path",
    "run.from",
)
#: The optimizer's state depends on them.
_OF_THE_MODEL = ("model.freeze", "model.unfreeze", "model.unfreeze_tower_blocks", "model.init", *_OF_THE_FIRST_START)
_BUDGETS = ("max_pixels", "video_max_pixels", "video_max_frames", "video_fps", *TILE_KEYS)
_OF_THE_ROWS = tuple(f"data.{key}" for key in ("seq_length", "packing", "packing_buffer", *_BUDGETS))
_OF_THE_ORDER = ("train.seed", "train.global_batch_size", "data.shuffle", "data.streams")
#: What they name is compared, and not their text.
_PLACES = ("model.path", "data.path", "run.dir")
#: A run that has taken its last step still needs them, for its last evaluation.
_OF_THE_MACHINE = ("parallel.", "runtime.", "data.workers", "data.max_skipped", "train.micro_batch_size")
_LENGTHS = ("train.steps", "train.epochs")


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {_as_typed(self.old)} -> {_as_typed(self.new)}"


def resolve(config: Config, task: Task, device: str, validates: bool) -> Config:
    """Fills in the defaults that depend on the model, the device or the data, so that they can be stored."""
    adapter, train, optimizer, run = task.source.adapter, config.train, config.optimizer, config.run
    lr, pretrained_lr = optimizer.peaks(adapted=adapter is not None)
    lora = _filled(config.lora, rank=adapter.rank, alpha=adapter.alpha, dropout=adapter.dropout) if adapter else None
    return replace(
        config,
        lora=lora or config.lora,
        train=_filled(
            train,
            epochs=None if train.steps else 1.0,
            precision="bf16" if device == "cuda" else "fp32",
            task=task.source.location.task,
        ),
        optimizer=_filled(
            optimizer,
            lr=lr,
            pretrained_lr=None if pretrained_lr == lr else pretrained_lr,
            warmup_steps=WARMUP_SHARE,
            decay_steps=DECAY_SHARE if optimizer.schedule == "wsd" else None,
        ),
        run=_filled(run, eval_first=validates, export="best" if task.best_by and validates else "last"),
    )


def with_first_start(config: Config, before: Config) -> Config:
    """A run's record goes on saying what it began from."""
    tokens = config.model.new_tokens or before.model.new_tokens
    model = replace(config.model, path=before.model.path, new_tokens=tokens)
    names = [key.removeprefix("model.") for key in _OF_THE_FIRST_START if key.startswith("model.")]
    return replace(
        config,
        model=_filled(model, **{name: getattr(before.model, name) for name in names}),
        lora=_filled(config.lora, path=before.lora.path),
        run=_filled(config.run, from_=before.run.from_),
    )


def changes(before: Config, now: Config) -> list[Change]:
    old, new = before.flat(), now.flat()
    keys = [key for key in old | new if key not in (*_PLACES, "run.time_limit_minutes")]
    return [Change(key, old.get(key), new.get(key)) for key in keys if _differs(key, old.get(key), new.get(key))]


def sets_budgets(config: Config) -> bool:
    return any(getattr(config.data, key) is not None for key in _BUDGETS)


def changes_rows(found: list[Change], task: str) -> bool:
    return any(_is_of_the_rows(change.key, task) for change in found)


def check_can_resume(found: list[Change], task: str, run_dir: str) -> None:
    check_can_branch(found, run_dir)
    if fixed := [c for c in found if c.key in ("run.from", *_OF_THE_ORDER) or _is_of_the_rows(c.key, task)]:
        raise UserError(
            f"This run can only resume as it started, with {_as_before(fixed)}. Leave that out, or branch off with "
            f"run.from={run_dir} and a new run.dir."
        )


def check_can_branch(found: list[Change], origin: str) -> None:
    if fixed := [change for change in found if change.key in _OF_THE_MODEL and change.key != "run.from"]:
        raise UserError(
            f"This run can only go on with {_as_before(fixed)}. Leave that out, or start from its weights with "
            f"model.path={origin} and a new run.dir."
        )


def check_nothing_is_ignored(found: list[Change], config: Config, step: int, exported: bool) -> None:
    """For a run with no step left to take. One that is not exported yet may be told to end where it stands."""
    allowed = () if exported else (*_OF_THE_MACHINE, *(_LENGTHS if config.train.steps in (step, None) else ()))
    if ignored := [change for change in found if not change.key.startswith(allowed)]:
        raise UserError(
            f"{config.run.dir} is complete at step {step}, so no step would use {', '.join(map(str, ignored))}. "
            "Nothing was changed. For another experiment, choose a new run.dir. To train on, raise train.steps or "
            "train.epochs. To export another checkpoint, use `convert`."
        )


def check_validation_keys(config: Config, keys: Collection[str]) -> None:
    """For data without validation rows. Only `keys` are judged: those that are new at this start."""
    run = config.run
    asked = {"run.eval_every": run.eval_every, "run.eval_first": run.eval_first, "run.export": run.export == "best"}
    for key in (key for key in asked if asked[key] and key in keys):
        raise UserError(
            f"{key}={_as_typed(config.flat()[key])} has no effect, because {config.data.path} has no validation rows. "
            "Hold some out with data.val_fraction or `shard --val-fraction`, or remove the key."
        )


def check_schedule(config: Config, total_steps: int, keys: Collection[str]) -> None:
    warmup, decay = phases(config.optimizer, total_steps)
    if warmup + decay > total_steps and {"optimizer.warmup_steps", "optimizer.decay_steps", *_LENGTHS} & {*keys}:
        lengths = f"optimizer.warmup_steps={warmup}" + (f" with optimizer.decay_steps={decay}" if decay else "")
        raise UserError(
            f"{lengths} is longer than the run, which has {total_steps} step(s), so the rate would never reach "
            "optimizer.lr. Give a share of the run, such as optimizer.warmup_steps=0.03."
        )


def _is_of_the_rows(key: str, task: str) -> bool:
    return key in _OF_THE_ROWS or key.startswith(f"{TASK_SECTIONS.get(task)}.")


def _differs(key: str, old: Any, new: Any) -> bool:
    if key in ("model.freeze", "model.unfreeze"):
        return set(old) != set(new)
    return old != new


def _filled[T](section: T, **defaults: Any) -> T:
    unset = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return replace(section, **unset)  # type: ignore[type-var]


def _as_before(found: list[Change]) -> str:
    return " ".join(f"{change.key}={_as_typed(change.old)}" for change in found)


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
