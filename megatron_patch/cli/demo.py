"""`megatron-patch demo`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_patch.errors import UserError
from megatron_patch.files import writing
from megatron_patch.registry import TASKS, resolved


def demo(
    task: Annotated[str, typer.Option(metavar="NAME", help="What to learn: a value of train.task.")] = "chat",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder. By default a new one under runs/.")
    ] = None,
) -> None:
    """Run the whole job offline: draw data, shard it, train a tiny model on two ranks, and test the export."""
    demos = {name: entry.demo for name, entry in TASKS.items() if entry.demo}
    if task.lower() not in demos:
        raise UserError(f"There is no demo for --task {task}. Choose from {', '.join(demos)}.")
    run_demo: Any = resolved(demos[task.lower()])
    with writing(out or Path("runs")):
        run_demo(out)
