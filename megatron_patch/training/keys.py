"""Resolving a run's keys, and judging which of them can take effect at this start."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from megatron_patch.config.keys import Effect, as_typed
from megatron_patch.config.schema import DECAY_SHARE, WARMUP_SHARE, Config, all_keys
from megatron_patch.errors import UserError
from megatron_patch.tasks.base import Task
from megatron_patch.training.schedule import phases


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {as_typed(self.old)} -> {as_typed(self.new)}"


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
    config = copy.deepcopy(config)
    config.model.path = before.model.path
    for name, key in all_keys().items():
        if key.affects == "start" and config[name] == key.default:
            config[name] = before[name]
    return config


def changes(before: Config, now: Config) -> list[Change]:
    old, new = before.flat(), now.flat()
    keys = [key for key in old | new if _effect(key) != "place"]
    return [Change(key, old.get(key), new.get(key)) for key in keys if _differs(key, old.get(key), new.get(key))]


def sets_budgets(config: Config) -> bool:
    """Whether any key that would otherwise come from the model's processor is set."""
    budgets = [name for name, key in all_keys().items() if key.affects == "rows" and key.default is None]
    return any(config[name] is not None for name in budgets if name.startswith("data."))


def changes_rows(found: list[Change]) -> bool:
    return any(_effect(change.key) == "rows" for change in found)


def check_can_resume(found: list[Change], run_dir: str) -> None:
    check_can_branch(found, run_dir)
    if fixed := [change for change in found if _effect(change.key) in ("start", "order", "rows")]:
        raise UserError(
            f"This run can only resume as it started, with {_as_before(fixed)}. Leave that out, or branch off with "
            f"run.from={run_dir} and a new run.dir."
        )


def check_can_branch(found: list[Change], origin: str) -> None:
    if fixed := [change for change in found if _effect(change.key) in ("start", "model") and change.key != "run.from"]:
        raise UserError(
            f"This run can only go on with {_as_before(fixed)}. Leave that out, or start from its weights with "
            f"model.path={origin} and a new run.dir."
        )


def check_nothing_is_ignored(found: list[Change], config: Config, step: int, exported: bool) -> None:
    """For a run with no step left to take. One that is not exported yet may be told to end where it stands."""
    allowed = [] if exported else ["machine"]
    if not exported and config.train.steps in (step, None):
        allowed.append("length")
    if ignored := [change for change in found if _effect(change.key) not in allowed]:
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
            f"{key}={as_typed(config.flat()[key])} has no effect, because {config.data.path} has no validation rows. "
            "Hold some out with data.val_fraction or `shard --val-fraction`, or remove the key."
        )


def check_schedule(config: Config, total_steps: int, keys: Collection[str]) -> None:
    warmup, decay = phases(config.optimizer, total_steps)
    deciding = {"optimizer.warmup_steps", "optimizer.decay_steps", "train.steps", "train.epochs"}
    if warmup + decay > total_steps and deciding.intersection(keys):
        lengths = f"optimizer.warmup_steps={warmup}" + (f" with optimizer.decay_steps={decay}" if decay else "")
        raise UserError(
            f"{lengths} is longer than the run, which has {total_steps} step(s), so the rate would never reach "
            "optimizer.lr. Give a share of the run, such as optimizer.warmup_steps=0.03."
        )


def _effect(key: str) -> Effect:
    return all_keys()[".".join(key.split(".")[:2])].affects  # a table's entry has a third part


def _differs(key: str, old: Any, new: Any) -> bool:
    if key in ("model.freeze", "model.unfreeze"):
        return set(old) != set(new)
    return old != new


def _filled[T](section: T, **defaults: Any) -> T:
    unset = {name: value for name, value in defaults.items() if getattr(section, name) is None}
    return replace(section, **unset)  # type: ignore[type-var]


def _as_before(found: list[Change]) -> str:
    return " ".join(f"{change.key}={as_typed(change.old)}" for change in found)
