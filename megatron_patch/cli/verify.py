"""`megatron-patch verify`."""

import os
from typing import Annotated

import typer

from megatron_patch.cli.options import Nproc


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

    named = [f"model.path={base}", f"lora.path={model}"] if base else [f"model.path={model}"]
    verdict = api.verify(parse_config([*(settings or []), *named]), nproc, layers, tolerance)
    if os.environ.get("RANK", "0") == "0":
        typer.echo(verdict)
        raise typer.Exit(0 if verdict.passed else 1)
