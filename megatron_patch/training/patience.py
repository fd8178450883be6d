"""`run.patience`: ends a run whose evaluations have stopped getting better."""

from typing import Any

from megatron_patch.checkpoint.runs import read_metrics
from megatron_patch.training.callbacks import Callback, Run
from megatron_patch.training.saving import best_line


class Patience(Callback):
    def is_wanted(self, run: Run) -> bool:
        return run.keys["run.patience"] is not None

    def on_start(self, run: Run) -> None:
        self._evaluations = [line for line in read_metrics(run.dir) if "eval_loss" in line]
        self._judge(run)

    def on_evaluation(self, run: Run, metrics: dict[str, Any]) -> None:
        self._evaluations.append(metrics)
        self._judge(run)

    def _judge(self, run: Run) -> None:
        best = best_line(self._evaluations, run.best_by)
        since = sum(best is None or line["step"] > best["step"] for line in self._evaluations)
        if since >= run.keys["run.patience"] and run.step < run.total_steps:
            after = f" after that of step {best['step']}" if best else ""
            run.stop(f"{since} evaluation(s) brought no new best{after}. To train on, raise run.patience.")
