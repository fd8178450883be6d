"""The commands that start ranks, `demo`, `train` and `verify`; `plan`, which comes before a run; and `export`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_patch.cli.options import Nproc, warn_of_repeats
from megatron_patch.errors import UserError
from megatron_patch.files import writing
from megatron_patch.registry import TASKS, resolved

_GPU_HELP = "Such as H100 or 'A100 40GB'. Figures may follow, as in H100,node=4,network=25, or stand for it."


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
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --dry-run: the GPUs to judge by, named as for `plan`.")
    ] = None,
    no_export: Annotated[
        bool, typer.Option("--no-export", help="Leave the export to the `export` command, which needs no GPU.")
    ] = False,
) -> None:
    """Train a model. The same command again resumes, and so does `train RUN`.

    The keys that every run needs are model.path, data.path and run.dir.
    """
    from megatron_patch import api

    if dry_run:
        outcome = api.dry_run_command(settings or [], nproc, gpu)
        typer.echo(outcome.text)
        raise typer.Exit(0 if outcome.fits else 1)
    if gpu is not None:
        raise UserError("--gpu goes with --dry-run. A real run finds its GPUs itself.")
    raise typer.Exit(api.train_command(settings or [], nproc, export=not no_export))


def plan(
    gpus: Annotated[int, typer.Option(metavar="N", help="How many GPUs there are, on all nodes together.")],
    gpu: Annotated[str, typer.Option(metavar="NAME", help=_GPU_HELP)],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECIPE.yaml | RUN] [KEY=VALUE]...", help="As for `train`. They all stay fixed."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Writes a recipe with these keys and the best layout.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replaces that file.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Prints the layouts as a list in JSON.")] = False,
) -> None:
    """Find the fastest layouts that fit some GPUs, with their memory, hours and disk space. Exits with 1 if none fits.

    It needs no GPU and no weights. model.path is enough, and data.path makes the times those of your rows.
    """
    from megatron_patch import api

    found = api.plan_command(settings or [], gpus, gpu, out, overwrite)
    if as_json:
        typer.echo("\n".join(found.notes), err=True)
    typer.echo(json.dumps(found.layouts, indent=2) if as_json else found)
    raise typer.Exit(0 if found.fits else 1)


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
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Keep only the first N layers of the tower and the decoder, or enough to have each kind.",
        ),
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
