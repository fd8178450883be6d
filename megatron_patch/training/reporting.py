"""Where a run's messages and metrics go: the terminal, train.log, metrics.jsonl and the callbacks."""

import contextlib
import json
import logging
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any

from megatron_patch.checkpoint.runs import METRICS, read_metrics
from megatron_patch.errors import UserError, printable
from megatron_patch.files import write_text
from megatron_patch.training import step_samples
from megatron_patch.training.callbacks import Callback, Run, wanted_callbacks
from megatron_patch.training.saving import best_step
from megatron_patch.training.spikes import SpikeWatch
from megatron_patch.training.start import Start

logger = logging.getLogger(__name__)

LOG = "train.log"
SECONDS_BETWEEN_LOG_LINES = 10.0


class RunLog(logging.Handler):
    """Takes the package's messages on one rank. They wait in memory until the start is accepted."""

    def __init__(self) -> None:
        super().__init__()
        self._path: Path | None = None
        self._waiting: list[str] = []
        self._line_is_open = False

    @contextlib.contextmanager
    def listening(self) -> Iterator["RunLog"]:
        logger = logging.getLogger("megatron_patch")
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(self)
        try:
            yield self
        finally:
            self._end_line()
            logger.removeHandler(self)

    def open(self, run_dir: Path) -> None:
        self._path = run_dir / LOG
        self._flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._end_line()
        print(
            printable(record.getMessage()), file=sys.stderr if record.levelno > logging.INFO else sys.stdout, flush=True
        )
        self.record(record.getMessage())

    def show(self, progress: str) -> None:
        """In place of the last such line, on a terminal."""
        print(f"\r{progress}\x1b[K", end="", flush=True)
        self._line_is_open = True

    def record(self, message: str) -> None:
        """In the file alone."""
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        self._waiting += [f"{now}  {line}\n" for line in printable(message).splitlines()]
        self._flush()

    def _flush(self) -> None:
        if self._path and self._waiting:
            lines, self._waiting = self._waiting, []
            # A full disk is reported where it costs something: at the metrics, or at a save.
            with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write("".join(lines))

    def _end_line(self) -> None:
        if self._line_is_open:
            print(flush=True)
        self._line_is_open = False


class Reporter:
    def __init__(self, start: Start, total_steps: int, log: RunLog, best_by: str | None, given: list[Callback]) -> None:
        state, folder = start.state, Path(start.config.run.dir)
        resumed_step = state.step if start.origin.kind == "resume" else None
        self._path, self._log, self._best_by = folder / METRICS, log, best_by
        # Later steps will be taken again.
        kept = [] if resumed_step is None else [line for line in read_metrics(folder) if line["step"] <= resumed_step]
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in kept))
        step_samples.cut_back(folder, resumed_step or 0)
        parent = start.origin.run_dir if start.origin.kind == "branch" else None
        inherited = [line for line in read_metrics(parent) if line["step"] <= state.step] if parent else []
        self._spikes = SpikeWatch(folder, inherited + kept)
        self.evaluated_steps = {line["step"] for line in kept if "eval_loss" in line}
        self._logged_at = float("-inf")
        self._losses: list[float] = []  #: since the last line of the log
        self.run = Run(folder, str(state.run_id), dict(state.keys), state.step, total_steps, best_by=best_by)
        self._callbacks = wanted_callbacks(self.run, given)
        for callback in self._callbacks:
            callback.on_start(self.run)

    def training_step(self, metrics: dict[str, Any], samples: step_samples.StepSamples, total_steps: int) -> None:
        step_samples.append(self.run.dir, samples)
        self._record(metrics)
        if warning := self._spikes.warning(metrics):
            logger.warning("%s", warning)
        if samples.skipped:
            logger.info("Step %d was skipped, as train.skip_steps asks.", samples.step)
        self.run.step, self.run.total_steps = metrics["step"], total_steps
        for callback in self._callbacks:
            callback.on_step(self.run, dict(metrics))
        if metrics["loss"] is not None:
            self._losses.append(metrics["loss"])
        line, on_terminal = _progress_line(metrics, total_steps), sys.stdout.isatty()
        if on_terminal:
            self._log.show(line)
        if time.monotonic() - self._logged_at >= SECONDS_BETWEEN_LOG_LINES or metrics["step"] == total_steps:
            if len(losses := self._losses) > 1:
                line += f"  (last {len(losses)} steps: mean loss {fmean(losses):.4f}, highest {max(losses):.4f})"
            (self._log.record if on_terminal else logger.info)(line)
            self._logged_at, self._losses = time.monotonic(), []

    def evaluation(self, metrics: dict[str, Any]) -> bool:
        """Returns whether this step is better than all that have a checkpoint."""
        self._record(metrics)
        loss = _number(metrics["eval_loss"], ".4f")
        measures = "".join(
            f", {name.removeprefix('eval_').replace('_', ' ')} {value:.3f}"
            for name, value in metrics.items()
            if isinstance(value, float) and not name.startswith("eval_loss")
        )
        step, skipped = metrics["step"], f", {metrics['eval_skipped']} skipped" if metrics["eval_skipped"] else ""
        logger.info(f"step {step}: validation loss {loss}{measures} on {metrics['eval_samples']} samples{skipped}")
        for callback in self._callbacks:
            callback.on_evaluation(self.run, dict(metrics))
        return best_step(self._path.parent, self._best_by, unsaved=step) == step

    def saved(self, checkpoints: list[Path]) -> None:
        for checkpoint in checkpoints:
            for callback in self._callbacks:
                callback.on_save(self.run, checkpoint)

    def end(self) -> None:
        for callback in self._callbacks:
            callback.on_end(self.run)

    def _record(self, metrics: dict[str, Any]) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(metrics, allow_nan=False) + "\n")
        except OSError as error:
            raise UserError(f"Could not write {self._path}: {error.strerror}. Make room, and run it again.") from None


def _progress_line(metrics: dict[str, Any], total_steps: int) -> str:
    parts = [
        f"step {metrics['step']}/{total_steps}",
        f"epoch {metrics['epoch']:.2f}",
        f"loss {_number(metrics['loss'], '.4f')}",
        *(
            f"{name.replace('_', ' ')} {_number(metrics[name], '.2f')}"
            for name in metrics
            if name.endswith("_accuracy")
        ),
        f"grad norm {_number(metrics['grad_norm'], '.3g')}",
        f"lr {metrics['lr']:.2e}",
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        f"{metrics['peak_memory_gib']:.1f} GiB",
        f"MFU {metrics['mfu']:.0%}" if metrics["mfu"] else "",
        f"busiest expert {share:.0%}" if (share := metrics.get("busiest_expert_share")) else "",
        f"{metrics['skipped_total']} skipped" if metrics["skipped_total"] else "",
        f"{timedelta(seconds=round(metrics['seconds_left']))} left",
    ]
    return "  ".join(filter(None, parts))


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
