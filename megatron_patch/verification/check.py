"""The part of `verify` that depends on the task."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from megatron_patch.data.datasets.mixture import Data
from megatron_patch.models.source import ModelSource
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.reference import Reference, compute_reference
from megatron_patch.verification.routing import SharedChoices
from megatron_patch.verification.rows import StoredRow, first_rows, global_batches


@dataclass(frozen=True)
class Check:
    """Chat's. Another task names a subclass in `register_task`. `shards` are None for made-up rows."""

    task: ChatTask

    @property
    def start(self) -> ModelSource:
        """For a task with a reference, the model that stands for that."""
        return self.task.source

    def conversations(self, shards: Data | None) -> list[StoredRow]:
        """To compare with what transformers' processor makes of them."""
        return first_rows(self.task, shards)

    def global_batches(self, shards: Data | None) -> Iterator[list[Any]]:
        return global_batches(self.task, shards)

    def expected(
        self,
        batches: list[Any],
        dtype: torch.dtype,
        device: torch.device,
        recompute: bool,
        choices: SharedChoices | None,
    ) -> Reference:
        return compute_reference(self.task.source, batches, dtype, device, recompute, choices)
