"""What a start of a run would do, and whether it may. The real start and the dry run both decide here."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.checkpoint.runs import exported_step, read_metrics, read_stamp
from megatron_patch.config.schema import Config
from megatron_patch.data.loader import StepLoader
from megatron_patch.errors import UserError
from megatron_patch.tasks.base import Task
from megatron_patch.training import keys
from megatron_patch.training.pruning import best_line
from megatron_patch.training.resuming import Origin
from megatron_patch.training.schedule import learning_rate, total_steps
from megatron_patch.training.state import TrainingState


@dataclass(frozen=True)
class Start:
    origin: Origin
    config: Config  #: resolved
    before: Config | None  #: resolved alike
    changes: list[keys.Change]
    state: TrainingState

    @classmethod
    def judge(cls, origin: Origin, task: Task, device: str, validates: bool) -> "Start":
        config = keys.resolve(origin.config, task, device, validates)
        before = origin.before and keys.resolve(origin.before, task, device, validates)
        changes = keys.changes(before, config) if before else []
        if origin.kind == "resume":
            keys.check_can_resume(changes, config.run.dir)
        elif origin.kind == "branch":
            keys.check_can_branch(changes, str(config.run.from_))
        start = cls(origin, config, before, changes, replace(origin.state, keys=config.flat()))
        if not validates:
            inherited = ["run.export", "run.eval_every"] if origin.kind == "branch" else []
            keys.check_validation_keys(config, [*start.new_keys, *inherited])
        if origin.kind == "resume" and config.run.export == "best" and "run.export" in start.new_keys:
            _check_best_is_saved(Path(config.run.dir), task.best_by)
        return start

    @property
    def new_keys(self) -> list[str]:
        """What a run has trained under is not refused later."""
        return [change.key for change in self.changes] if self.before else list(self.state.keys)

    def position(self, loader: StepLoader[Any]) -> TrainingState:
        """Sets the loader to where the run stands. Returns the state, which a branch under other keys has set back."""
        state = self.state
        streams = {int(stream): at.encode() for stream, at in state.streams.items()}
        if self.origin.kind == "resume":
            loader.load_state_dict(streams)
        elif self.origin.kind == "branch":
            same_rows = not keys.changes_rows(self.changes)
            if (samples := loader.follow(streams, same_rows)) is not None:
                rows = state.rows * samples // max(state.samples, 1) if self.config.data.packing else samples
                return replace(state, samples=samples, rows=rows, skipped=0, skipped_reasons={})
        return state

    def is_complete(self, samples_per_pass: int) -> bool:
        """Whether it has no step left to take. It then refuses keys that would be recorded, but never used."""
        config, step = self.config, self.state.step
        run_dir, changes = Path(config.run.dir), self.changes
        exported = exported_step(run_dir) is not None
        ended_early = exported and not any(change.key in ("train.steps", "train.epochs") for change in changes)
        if step < total_steps(config.train, self.state, samples_per_pass) and not ended_early:
            return False
        if self.origin.kind == "branch":
            raise UserError(f"run.from is at step {step}, which leaves no step to take. Raise train.steps or .epochs.")
        if exported:
            # A start that took no step left its keys in the record, but in no checkpoint.
            latest = ((read_stamp(run_dir) or {}).get("starts") or [{}])[-1].get("changes", {})
            changes = [each for each in changes if latest.get(each.key) != [each.old, each.new]]
            changes = [
                each for each in changes if each.key in self.origin.given or not each.key.startswith("parallel.")
            ]
        keys.check_nothing_is_ignored(changes, config, step, exported)
        return True

    def describe(self, samples_per_pass: int, first_samples: int, first_rows: int) -> list[str]:
        """From the size of the first step. Refuses a schedule that does not fit the run."""
        config, state = self.config, self.state
        later = replace(state, step=state.step + 1, samples=state.samples + first_samples, rows=state.rows + first_rows)
        total, size = total_steps(config.train, later, samples_per_pass), config.train.global_batch_size
        keys.check_schedule(config, total, self.new_keys)
        per_step = f"{min(size, samples_per_pass):,}" if not config.train.fills_steps else f"{size:,}"
        if config.data.packing:
            per_step = f"about {size * later.samples / max(later.rows, size):,.0f}"
        about = "about " if later.samples != later.rows and config.train.steps is None else ""
        lines = [f"{samples_per_pass:,} samples, {per_step} samples per step, {about}{total:,} steps in all"]
        lines += [f"From step {later.step}, {change}" for change in self.changes]
        if self.before:
            old_total = max(state.step, total_steps(self.before.train, self.origin.state, samples_per_pass))
            old = learning_rate(self.before.optimizer, state.step, old_total)
            new = learning_rate(config.optimizer, later.step, total)
            if self.changes and not old / 2 <= new <= old * 2:
                lines.append(f"The learning rate jumps from {old:.3g} at step {state.step} to {new:.3g}.")
        return lines + self._notes_on_position()

    def _notes_on_position(self) -> list[str]:
        model = Path(self.state.model_path)
        if self.origin.kind == "new" and model.parent.name == "checkpoints":
            return [f"Only the weights come from {model}: the optimizer and the data begin anew. run.from keeps them."]
        if self.state.samples == self.origin.state.samples:
            return []
        if self.state.samples == 0:
            return ["The data begin at their first sample, since their order or their rows differ from the origin's."]
        return [f"Up to {self.origin.state.samples - self.state.samples:,} samples come again, since the rows differ."]


def _check_best_is_saved(run_dir: Path, measure: str | None) -> None:
    best = best_line(read_metrics(run_dir), measure)
    if best and best["step"] not in saved_checkpoints(run_dir):
        raise UserError(
            f"run.export=best cannot be set now: the best step so far, {best['step']}, has no checkpoint. "
            "Leave the key out, and export another checkpoint with `convert`."
        )
