"""Options of the commands that run a trained model."""

from enum import StrEnum
from typing import Annotated

import typer

from megatron_patch.cli.convert import Dtype


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


DeviceOption = Annotated[Device, typer.Option(case_sensitive=False, help="auto takes the first GPU, if there is one.")]
DtypeOption = Annotated[
    Dtype | None, typer.Option(case_sensitive=False, help="By default bfloat16 on a GPU, and float32 on a CPU.")
]
