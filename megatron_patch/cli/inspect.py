"""`megatron-patch inspect`."""

import sys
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
    from megatron_patch.config.parse import parse_config
    from megatron_patch.config.schema import all_keys
    from megatron_patch.inference.guarding import Inputs
    from megatron_patch.inference.outputs import free_file

    settings, roots = settings or [], media_root or []
    config = parse_config([*settings, *([f"model.path={model}"] if model else []), f"data.path={data}"])
    named = [name for name, key in all_keys().items() if "path" in key.traits and name in config.all_added]
    parts = (config.model.vision, config.model.language, *(config[name] for name in named))
    files = [Path(each) for each in (*settings[:1], *parts) if each]  # a recipe comes first, and a part may be a file
    models = [config.model.path, config.lora.path, *parts]
    inputs = Inputs(files=files, models=models, data=config.data.path, media_roots=roots)
    out = free_file(out, overwrite, "inspect.html", inputs)
    limit, show = None if every else min(samples, sys.maxsize), min(show, sys.maxsize)
    from megatron_patch.inspection.run import run_inspection

    summary = run_inspection(config, out, split=split, limit=limit, cards=show, media_roots=roots)
    typer.echo(f"{summary}\n\nWrote {out}.")
