"""`megatron-patch train`."""

from typing import Annotated

import typer

from megatron_patch.cli.options import Nproc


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
) -> None:
    """Train a model. The same command again resumes, and so does `train RUN`.

    The keys that every run needs are model.path, data.path and run.dir.
    """
    from megatron_patch import api

    if dry_run:
        typer.echo(api.dry_run(settings or [], nproc))
    else:
        raise typer.Exit(api.train_command(settings or [], nproc))
