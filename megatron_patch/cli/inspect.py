"""`megatron-patch inspect`."""

from pathlib import Path
from typing import Annotated

import typer


def inspect(
    data: Annotated[str, typer.Argument(metavar="DATA", help="Anything that data.path takes.")],
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG.yaml] [KEY=VALUE]...", help="As for train, such as data.seq_length=2048."),
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="A hub id or a checkpoint. Its weights are not read.")
    ] = None,
    split: Annotated[str, typer.Option(metavar="NAME", help="train, val or test.")] = "train",
    media_root: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="As for shard.")] = None,
    samples: Annotated[int, typer.Option(min=1, metavar="N", help="How many samples to look at.")] = 1000,
    every: Annotated[bool, typer.Option("--all", help="Look at every sample.")] = False,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many samples the page shows.")] = 24,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page; by default inspect.html, or the next free name.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the page if it exists.")] = False,
) -> None:
    """Show what a model will see of a dataset: a summary, and an HTML page of samples."""
    from megatron_patch import api
    from megatron_patch.config.parse import parse_config

    config = parse_config([*(settings or []), *([f"model.path={model}"] if model else []), f"data.path={data}"])
    limit, roots = None if every else samples, media_root or []
    summary, page = api.inspect(config, out, overwrite, split=split, limit=limit, cards=show, media_roots=roots)
    typer.echo(f"{summary}\n\nWrote {page}.")
