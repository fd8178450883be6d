"""What a start of a run would do with its keys, and whether it may. The real start and the dry run both decide here."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.checkpoint.runs import exported_step, read_metrics
from megatron_patch.config.keys import Effect, as_typed
from megatron_patch.config.schema import DECAY_SHARE, WARMUP_SHARE, Config, all_keys
from megatron_patch.data.loader import StepLoader
from megatron_patch.errors import UserError
from megatron_patch.tasks.base import Task
from megatron_patch.training.resuming import Origin
from megatron_patch.training.rollback import rollback_advice
from megatron_patch.training.saving import best_line
from megatron_patch.training.starts import latest_start, read_ending
from megatron_patch.training.state import TrainingState, learning_rate, phases, total_steps


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}: {as_typed(self.old)} -> {as_typed(self.new)}"


@dataclass(frozen=True)
class Start:
    origin: Origin
    config: Config  #: resolved
    before: Config | None  #: resolved alike
    changes: list[Change]
    state: TrainingState

    @classmethod
    def judge(cls, origin: Origin, task: Task, device: str, validates: bool) -> "Start":
        config = resolve(origin.config, task, device, validates)
        before = origin.before and resolve(origin.before, task, device, validates)
        if validates and _adds_patience(origin) and not _unsaved_best(origin, task.best_by):
            config = replace(config, run=replace(config.run, export="best"))
        changes = changed_keys(before, config) if before else []
        if origin.kind == "resume":
            check_can_resume(changes, config.run.dir)
            _check_same_validation(before or config, config)
        elif origin.kind == "branch":
            check_can_branch(changes, str(config.run.from_))
        start = cls(origin, config, before, changes, replace(origin.state, keys=config.flat()))
        start._check_skips_are_to_come()
        if not validates:
            inherited = ["run.export", "run.eval_every", "run.patience"] if origin.kind == "branch" else []
            check_validation_keys(config, [*start.new_keys, *inherited])
        if config.run.export == "best" and "run.export" in start.new_keys:
            _check_best_is_saved(origin, task.best_by)
        return start

    @property
    def new_keys(self) -> list[str]:
        """What a run has trained under is not refused later."""
        return [change.key for change in self.changes] if self.before else list(self.state.keys)

    @property
    def new_skips(self) -> list[int]:
        return sorted({*self.config.train.skip_steps} - {*(self.before.train.skip_steps if self.before else ())})

    def _check_skips_are_to_come(self) -> None:
        if taken := [step for step in self.new_skips if step <= self.state.step]:
            run_dir = self.origin.run_dir
            advice = rollback_advice(run_dir, taken[0], self.config) if run_dir else "Give run.from an earlier one."
            raise UserError(
                f"train.skip_steps names step {taken[0]}, but the checkpoint to go on from, of step {self.state.step}, "
                f"has already trained on it. {advice}"
            )

    def position(self, loader: StepLoader[Any]) -> TrainingState:
        """Sets the loader to where the run stands. Returns the state, which a branch under other keys has set back."""
        state = self.state
        streams = {int(stream): at.encode() for stream, at in state.streams.items()}
        if self.origin.kind == "resume":
            loader.load_state_dict(streams)
        elif self.origin.kind == "branch":
            same_rows = not changes_rows(self.changes)
            if (samples := loader.follow(streams, same_rows)) is not None:
                if ahead := [step for step in self.config.train.skip_steps if step > state.step]:
                    raise UserError(
                        f"train.skip_steps names step {ahead[0]}, which would have other samples than in "
                        f"{self.config.run.from_}: the data, or keys that shape or order the rows, differ. Go back to "
                        "those of that run, or set train.skip_steps=[]."
                    )
                rows = state.rows * samples // max(state.samples, 1) if self.config.data.packing else samples
                return replace(state, samples=samples, rows=rows, skipped=0, skipped_reasons={})
        return state

    def is_complete(self, samples_per_pass: int) -> bool:
        """Whether it has no step left to take. It then refuses keys that would be recorded, but never used."""
        config, step = self.config, self.state.step
        run_dir, changes = Path(config.run.dir), self.changes
        exported = exported_step(run_dir) is not None
        has_same_length = not any(_effect(change.key) == "length" for change in changes)
        has_ended = exported or read_ending(run_dir) is not None
        ended_early = has_ended and has_same_length and step == max(saved_checkpoints(run_dir))
        if step < total_steps(config.train, self.state, samples_per_pass) and not ended_early:
            return False
        if self.origin.kind == "branch":
            raise UserError(f"run.from is at step {step}, which leaves no step to take. Raise train.steps or .epochs.")
        if exported:
            # A start that took no step left its keys in the record, but in no checkpoint.
            latest = latest_start(run_dir).get("changes", {})
            changes = [each for each in changes if latest.get(each.key) != [each.old, each.new]]
            changes = [
                each for each in changes if each.key in self.origin.given or not each.key.startswith("parallel.")
            ]
        check_nothing_is_ignored(changes, config, step, exported)
        return True

    def describe(self, samples_per_pass: int, first_samples: int, first_rows: int) -> list[str]:
        """From the size of the first step. Refuses a schedule that does not fit the run."""
        config, state = self.config, self.state
        later = replace(state, step=state.step + 1, samples=state.samples + first_samples, rows=state.rows + first_rows)
        total, size = total_steps(config.train, later, samples_per_pass), config.train.global_batch_size
        check_schedule(config, total, self.new_keys)
        check_patience(config, total, samples_per_pass / max(later.samples / later.step, 1), self.new_keys)
        per_step = f"{min(size, samples_per_pass):,}" if not config.train.fills_steps else f"{size:,}"
        if config.data.packing:
            per_step = f"about {size * later.samples / max(later.rows, size):,.0f}"
        about = "about " if later.samples != later.rows and config.train.steps is None else ""
        lines = [f"{samples_per_pass:,} samples, {per_step} samples per step, {about}{total:,} steps in all"]
        if self.origin.kind == "new":
            lines += [f"{name} is at commit {commit}" for name, commit in state.commits.items()]
        lines += [f"From step {later.step}, {change}" for change in self.changes]
        if _adds_patience(self.origin) and config.run.export == "last":
            lines.append("run.export stays last, because the best step so far has no checkpoint.")
        lines += self._notes_on_skips(total)
        if self.before:
            old_total = max(state.step, total_steps(self.before.train, self.origin.state, samples_per_pass))
            old = learning_rate(self.before.optimizer, state.step, old_total)
            new = learning_rate(config.optimizer, later.step, total)
            if self.changes and not old / 2 <= new <= old * 2:
                lines.append(f"The learning rate jumps from {old:.3g} at step {state.step} to {new:.3g}.")
        return lines + self._notes_on_position()

    def _notes_on_skips(self, total: int) -> list[str]:
        if not (beyond := [step for step in self.new_skips if step > total]):
            return []
        if self.config.train.steps is not None:
            raise UserError(f"train.skip_steps names step {beyond[0]}, but the run ends at step {total}. Correct it.")
        return [f"The run will probably end before step {beyond[0]}, which train.skip_steps names."]

    def _notes_on_position(self) -> list[str]:
        model = Path(self.state.model_path)
        if self.origin.kind == "new" and model.parent.name == "checkpoints":
            return [f"Only the weights come from {model}: the optimizer and the data begin anew. run.from keeps them."]
        if self.state.samples == self.origin.state.samples:
            return []
        if self.state.samples == 0:
            return ["The data begin at their first sample, since their order or their rows differ from the origin's."]
        return [f"Up to {self.origin.state.samples - self.state.samples:,} samples come again, since the rows differ."]


def _check_same_validation(before: Config, now: Config) -> None:
    """The best checkpoint is chosen by losses that must be comparable. The data may have moved."""
    old, new = ([Path(path).name for path in each.data.val_paths] for each in (before, now))
    if old != new and best_line(read_metrics(Path(now.run.dir)), None):
        raise UserError(
            f"This run has been evaluated with data.val_path={as_typed(before.data.val_path)}. Leave the key out, "
            f"or branch off with run.from={now.run.dir} and a new run.dir."
        )


def _adds_patience(origin: Origin) -> bool:
    """And leaves run.export open. The stored value is then one that was chosen without patience."""
    before, run = origin.before, origin.config.run
    latest = latest_start(Path(run.dir)).get("changes", {}) if origin.kind == "resume" else {}
    if latest.get("run.patience") == [None, run.patience]:
        return False  # that start has decided, though it may have saved nothing
    return bool(before and run.patience and not before.run.patience and "run.export" not in origin.given)


def _unsaved_best(origin: Origin, measure: str | None) -> dict[str, Any] | None:
    """A resumed run's best evaluation so far, if that step has no checkpoint."""
    run_dir = Path(origin.config.run.dir)
    lines = read_metrics(run_dir) if origin.kind == "resume" else []
    best = best_line((line for line in lines if line["step"] <= origin.state.step), measure)
    return best if best and best["step"] not in saved_checkpoints(run_dir) else None


def _check_best_is_saved(origin: Origin, measure: str | None) -> None:
    if best := _unsaved_best(origin, measure):
        raise UserError(
            f"run.export=best cannot be set now: the best step so far, {best['step']}, has no checkpoint. "
            "Leave the key out, and export another checkpoint with `convert`."
        )


def resolve(config: Config, task: Task, device: str, validates: bool) -> Config:
    """Fills in the defaults that depend on the model, the device or the data, so that they can be stored."""
    adapter, train, optimizer, run = task.source.adapter, config.train, config.optimizer, config.run
    lr, pretrained_lr = optimizer.peaks(adapter is not None, train.task or task.source.location.task)
    lora = _filled(config.lora, rank=adapter.rank, alpha=adapter.alpha, dropout=adapter.dropout) if adapter else None
    return replace(
        config,
        lora=lora or config.lora,
        train=_filled(
            replace(train, skip_steps=sorted({*train.skip_steps})),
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
        run=_filled(
            run, eval_first=validates, export="best" if (task.best_by or run.patience) and validates else "last"
        ),
    )


def changed_keys(before: Config, now: Config) -> list[Change]:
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
    asked = {"run.patience": run.patience, "run.eval_every": run.eval_every, "run.eval_first": run.eval_first}
    asked["run.export"] = run.export == "best"
    if key := next((key for key in asked if asked[key] and key in keys), None):
        raise UserError(
            f"{key}={as_typed(config.flat()[key])} has no effect, because {as_typed(config.data.path)} has no "
            "validation rows. Hold some out with data.val_fraction or `shard --val-fraction`, give data.val_path, "
            "or remove the key."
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


def check_patience(config: Config, total_steps: int, steps_per_pass: float, keys: Collection[str]) -> None:
    run = config.run
    if run.patience and {"run.patience", "run.eval_every", "run.save_every"}.intersection(keys):
        interval = run.save_every if run.eval_every is None else run.eval_every
        if interval == "epoch":
            evaluates = config.train.epochs > 1 if config.train.epochs else total_steps > steps_per_pass
        else:
            evaluates = 0 < interval < total_steps
        if not evaluates:
            raise UserError(
                f"run.patience={run.patience} has no effect, because no evaluation is scheduled before the last of the "
                f"run's {total_steps} step(s). Set run.eval_every to fewer steps, or remove the key."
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
