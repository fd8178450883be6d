"""`megatron-patch train`."""

from typing import Annotated

import typer

from megatron_patch.cli.options import Nproc


def train(
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG.yaml] [KEY=VALUE]...", help="A recipe, then keys that override it."),
    ] = None,
    nproc: Nproc = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and describe the run, without weights or GPUs.")
    ] = False,
) -> None:
    """Train a model. The same command again resumes.

    The keys that every run needs are model.path, data.path and run.dir.
    """
    from megatron_patch import api
    from megatron_patch.config.parse import parse_config

    config = parse_config(settings or [])
    if dry_run:
        typer.echo(api.dry_run(config, nproc))
    else:
        api.train(config, nproc)
