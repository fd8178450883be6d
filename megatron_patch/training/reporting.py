"""Where metrics go: metrics.jsonl, the progress line, TensorBoard and Weights & Biases. Only rank 0 reports."""

import contextlib
import json
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from megatron_patch.config.schema import Config
from megatron_patch.files import write_text

METRICS = "metrics.jsonl"
SECONDS_BETWEEN_LOG_LINES = 10.0


class Reporter:
    def __init__(self, config: Config, run_id: str, resumed_step: int | None) -> None:
        folder = Path(config.run.dir)
        self._path = folder / METRICS
        # Later steps will be taken again.
        kept = [] if resumed_step is None else [line for line in read_metrics(folder) if line["step"] <= resumed_step]
        write_text(self._path, "".join(json.dumps(line) + "\n" for line in kept))
        self.evaluated_steps = {line["step"] for line in kept if "eval_loss" in line}
        self._printed_at = float("-inf")
        self._line_is_open = False
        self._tensorboard = self._wandb = None
        if config.run.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            purge_step = 0 if resumed_step is None else resumed_step + 1
            self._tensorboard = SummaryWriter(str(folder / "tensorboard"), purge_step=purge_step)
        if config.run.wandb_project:
            import wandb

            self._wandb = wandb.init(
                project=config.run.wandb_project, id=run_id, resume="allow", dir=folder, config=asdict(config)
            )
            # Our own axis: W&B's counter cannot go back to the step that a run resumes from.
            self._wandb.define_metric("*", step_metric="step")

    def training_step(self, metrics: dict[str, Any], total_steps: int) -> None:
        self._record(metrics)
        line = _progress_line(metrics, total_steps)
        if sys.stdout.isatty():
            print(f"\r{line}\x1b[K", end="", flush=True)
            self._line_is_open = True
        elif time.monotonic() - self._printed_at >= SECONDS_BETWEEN_LOG_LINES or metrics["step"] == total_steps:
            print(line, flush=True)
            self._printed_at = time.monotonic()

    def evaluation(self, metrics: dict[str, Any]) -> None:
        self._record(metrics)
        loss = _number(metrics["eval_loss"], ".4f")
        measures = "".join(
            f", {name.removeprefix('eval_').replace('_', ' ')} {value:.3f}"
            for name, value in metrics.items()
            if isinstance(value, float) and not name.startswith("eval_loss")
        )
        self.say(f"step {metrics['step']}: validation loss {loss}{measures} on {metrics['eval_samples']} samples")

    def say(self, message: str) -> None:
        print(f"\n{message}" if self._line_is_open else message, flush=True)
        self._line_is_open = False

    def close(self) -> None:
        if self._line_is_open:
            print(flush=True)
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            self._wandb.finish()

    def _record(self, metrics: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        for name, dataset in metrics.get("datasets", {}).items():
            if dataset["eval_loss"] is not None:
                numbers[f"eval_loss/{name}"] = dataset["eval_loss"]
        if self._tensorboard:
            for name in numbers.keys() - {"step"}:
                self._tensorboard.add_scalar(name, numbers[name], metrics["step"])
        if self._wandb:
            self._wandb.log(numbers)


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl. A run that was killed may have left a part of one."""
    path, lines = run_dir / METRICS, []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        with contextlib.suppress(ValueError):
            lines.append(json.loads(line))
    return lines


def _progress_line(metrics: dict[str, Any], total_steps: int) -> str:
    parts = [
        f"step {metrics['step']}/{total_steps}",
        f"loss {_number(metrics['loss'], '.4f')}",
        f"grad norm {_number(metrics['grad_norm'], '.3g')}",
        f"lr {metrics['lr']:.2e}",
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        f"MFU {metrics['mfu']:.0%}" if metrics["mfu"] else "",
        f"{metrics['skipped_total']} skipped" if metrics["skipped_total"] else "",
        f"{timedelta(seconds=round(metrics['seconds_left']))} left",
    ]
    return "  ".join(filter(None, parts))


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
