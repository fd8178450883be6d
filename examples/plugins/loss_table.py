"""A callback: keeps the training and validation losses in losses.csv, in the run's folder.

megatron-patch train RECIPE --plugin examples/plugins/loss_table.py
"""

import csv
from pathlib import Path
from typing import Any

from megatron_patch import Callback, Run, register_callback

COLUMNS = ("step", "loss", "eval_loss")


class LossTable(Callback):
    def on_start(self, run: Run) -> None:
        self.path, self.rows = run.dir / "losses.csv", {}
        if run.step and self.path.exists():
            # A resumed run takes the steps after its checkpoint again.
            stored = csv.DictReader(self.path.read_text().splitlines())
            self.rows = {int(row["step"]): row for row in stored if int(row["step"]) <= run.step}

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        self.rows.setdefault(metrics["step"], {}).update(metrics)

    on_evaluation = on_step

    def on_save(self, run: Run, checkpoint: Path) -> None:
        self.write()

    def on_end(self, run: Run) -> None:
        self.write()

    def write(self) -> None:
        with self.path.open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(self.rows.values())


register_callback("loss_table", LossTable)
