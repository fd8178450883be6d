"""The commands that start ranks, `demo`, `train` and `verify`; and `export`, which ends a run."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_patch.cli.options import Nproc, warn_of_repeats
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


def train(
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE.yaml | RUN] [KEY=VALUE]...",
            help="A recipe, or the folder of a run to resume, and then keys that override it.",
        ),
    ] = None,
    nproc: Nproc = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and describe the run, without weights or GPUs.")
    ] = False,
    no_export: Annotated[
        bool, typer.Option("--no-export", help="Leave the export to the `export` command, which needs no GPU.")
    ] = False,
) -> None:
    """Train a model. The same command again resumes, and so does `train RUN`.

    The keys that every run needs are model.path, data.path and run.dir.
    """
    from megatron_patch import api

    if dry_run:
        typer.echo(api.dry_run(settings or [], nproc))
    else:
        raise typer.Exit(api.train_command(settings or [], nproc, export=not no_export))


def export(
    settings: Annotated[
        list[str],
        typer.Argument(metavar="RUN | [RECIPE.yaml] [KEY=VALUE]...", help="A run's folder, or what `train` was given."),
    ],
    status: Annotated[bool, typer.Option("--status", help="Only print unfinished, due or exported.")] = False,
) -> None:
    """Write the export of a run whose training has ended, in one process and without a GPU."""
    from megatron_patch import api
    from megatron_patch.training.request import read_request
    from megatron_patch.training.starts import export_status

    if status:
        typer.echo(export_status(Path(read_request(settings).config.run.dir)))
    else:
        api.export_command(settings)


def verify(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, Hugging Face folder, Megatron checkpoint or adapter.")
    ],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The keys of train, such as parallel.tensor=2.")
    ] = None,
    nproc: Nproc = None,
    layers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep only the first N layers of the tower and the decoder.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="The relative error allowed: 1e-4 in fp32, 0.1 in bf16.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="An adapter's base, if it is not the one that it names.")
    ] = None,
) -> None:
    """Compare token ids, labels, pixels, logits, loss and every gradient with transformers, in a parallel layout."""
    from megatron_patch import api
    from megatron_patch.config.parse import parse_config

    warn_of_repeats(settings or [])
    named = [f"model.path={base}", f"lora.path={model}"] if base else [f"model.path={model}"]
    verdict = api.verify(parse_config([*(settings or []), *named]), nproc, layers, tolerance)
    if os.environ.get("RANK", "0") == "0":
        typer.echo(verdict)
        raise typer.Exit(0 if verdict.passed else 1)
