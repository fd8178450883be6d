"""Options and help that several commands share."""

import textwrap
from enum import StrEnum
from typing import Annotated

import typer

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
