"""The command that changes a model's format: `convert`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from megatron_patch.cli.options import Dtype


class Format(StrEnum):
    transformers = "transformers"
    original = "original"


def convert(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SRC", help="A hub id, Hugging Face folder, Megatron checkpoint, run folder or adapter."
        ),
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    dtype: Annotated[
        Dtype | None, typer.Option(case_sensitive=False, help="An export's type. By default each tensor's original.")
    ] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a LoRA run's adapter, for PEFT, unmerged.")] = False,
    format: Annotated[
        Format | None, typer.Option(case_sensitive=False, help="For a family with two formats. By default its own.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="An adapter's base, if it is not the one that it names.")
    ] = None,
) -> None:
    """Convert Hugging Face to Megatron or back. The direction is detected, and an adapter is merged."""
    from megatron_patch import api

    kind = api.convert(
        source, destination, dtype and dtype.value, adapter=adapter, format=format and format.value, base=base
    )
    typer.echo(f"Wrote a {kind} checkpoint to {destination}")
