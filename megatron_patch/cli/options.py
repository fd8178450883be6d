"""Options and help that several commands share."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from megatron_patch.config.data import DataConfig
from megatron_patch.config.parse import repeated_keys
from megatron_patch.config.schema import Config

Nproc = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Local ranks to start. By default every GPU, or what the layout needs."),
]


def keys_and_defaults() -> str:
    sections = []
    for section, keys in Config().nested().items():
        text = "  ".join(f"{name}={'null' if value is None else str(value).lower()}" for name, value in keys.items())
        sections.append(textwrap.fill(text, 96, initial_indent=f"{section + '.':<11}", subsequent_indent=" " * 11))
    return "\b\nKeys and their defaults:\n" + "\n".join(sections)  # \b keeps the lines as they are


class Dtype(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


DeviceOption = Annotated[Device, typer.Option(case_sensitive=False, help="auto takes the first GPU, if there is one.")]
DtypeOption = Annotated[
    Dtype | None, typer.Option(case_sensitive=False, help="By default bfloat16 on a GPU, and float32 on a CPU.")
]


Question = Annotated[
    str | None,
    typer.Option(metavar="TEMPLATE", help="Builds the question from a row's columns, as in '<image>{query} Be brief.'"),
]
Answer = Annotated[str | None, typer.Option(metavar="TEMPLATE", help="Builds the answer, as in '{label}'.")]
ImageColumns = Annotated[
    list[str] | None, typer.Option("--image", metavar="COLUMN", help="Holds a row's images or videos. Repeatable.")
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt of every conversation.")]
MediaRoots = Annotated[
    list[Path] | None,
    typer.Option(metavar="DIR", help="A folder that media paths start from, besides the input's. Repeatable."),
]


def with_options(data: DataConfig, **options: Any) -> DataConfig:
    """An option that is given replaces the key of its name."""
    given: dict[str, Any] = {
        name: list(map(str, value)) if isinstance(value, list) else value for name, value in options.items() if value
    }
    return replace(data, **given)


def warn_of_repeats(settings: Sequence[str]) -> None:
    for warning in repeated_keys(settings):
        typer.echo(warning, err=True)
