"""What the training loop asks of a task."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from megatron_patch.checkpoint.huggingface import Patches
from megatron_patch.data.loader import StepLoader
from megatron_patch.runtime.groups import Groups


@dataclass(frozen=True)
class MicroBatch:
    description: Any  #: small, picklable and on the CPU; every rank of the replica gets it
    pixels: dict[str, torch.Tensor]  #: only the first stage gets these, on its device
    samples: int
    tokens: int
    labelled: int  #: the loss's denominator
    flops: float


class Task(Protocol):
    def loader(self, data: str, dp_rank: int, dp_size: int) -> StepLoader[Any]: ...

    def validation(self, data: str, dp_rank: int, dp_size: int) -> Mapping[str, Iterable[Any]]:
        """This rank's batches of each validation set. They can be iterated again."""

    def micro_batch(self, batch: Any | None) -> MicroBatch:
        """For None, one that adds nothing to the loss and only keeps a pipeline in step."""

    def build_model(self, groups: Groups, chunk: int) -> torch.nn.Module:
        """One stage, with its values still to be loaded. `chunk` counts this rank's virtual stages."""

    def forward(self, model: torch.nn.Module, micro_batch: MicroBatch, groups: Groups) -> torch.Tensor:
        """The stage's output: on the last stage, the loss of each label that this rank holds."""

    def export_patches(self) -> Patches: ...
