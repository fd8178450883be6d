"""`megatron-patch convert`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Dtype(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


def convert(
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A hub id, Hugging Face folder, Megatron checkpoint or run folder.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    dtype: Annotated[
        Dtype | None, typer.Option(case_sensitive=False, help="An export's type. By default each tensor's original.")
    ] = None,
) -> None:
    """Convert Hugging Face to Megatron or back. The direction is detected."""
    from megatron_patch import api

    typer.echo(f"Wrote a {api.convert(source, destination, dtype and dtype.value)} checkpoint to {destination}")
