"""`run.patience`: ends a run whose evaluations have stopped getting better."""

import itertools
from typing import Any

from megatron_patch.training.callbacks import Callback, Run
from megatron_patch.training.lineage import evaluations
from megatron_patch.training.saving import best_line


class Patience(Callback):
    def is_wanted(self, run: Run) -> bool:
        return run.keys["run.patience"] is not None

    def on_start(self, run: Run) -> None:
        self._evaluations = {line["step"]: line for line in evaluations(run.dir)}
        self._judge(run)

    def on_evaluation(self, run: Run, metrics: dict[str, Any]) -> None:
        self._evaluations[metrics["step"]] = metrics
        self._judge(run)

    def _judge(self, run: Run) -> None:
        best = best_line(self._evaluations.values(), run.best_by)
        skipped = set(run.keys["train.skip_steps"])  # after only such steps, the weights are still the same
        since = sum(
            (best is None or step > best["step"]) and not skipped.issuperset(range(earlier + 1, step + 1))
            for earlier, step in itertools.pairwise([-1, *self._evaluations])
        )
        if since >= run.keys["run.patience"] and run.step < run.total_steps:
            after = f" after that of step {best['step']}" if best else ""
            run.stop(f"{since} evaluation(s) brought no new best{after}. To train on, raise run.patience.")
