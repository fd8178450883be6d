"""`megatron-patch demo`."""

import importlib
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megatron_patch.files import writing


class DemoTask(StrEnum):
    chat = "chat"
    regions = "regions"
    search = "search"


def demo(
    task: Annotated[DemoTask, typer.Option(case_sensitive=False, help="What to learn.")] = DemoTask.chat,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder. By default a new one under runs/.")
    ] = None,
) -> None:
    """Run the whole job offline: draw data, shard it, train a tiny model on two ranks, and test the export."""
    with writing(out or Path("runs")):
        importlib.import_module(f"megatron_patch.demo.{task.value}").run_demo(out)
