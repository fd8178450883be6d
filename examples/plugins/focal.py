"""A task: chat with the focal loss, under which a token counts less the surer the model already is of it.

megatron-patch train RECIPE --plugin examples/plugins/focal.py train.task=focal focal.gamma=2
"""

from dataclasses import dataclass
from typing import Any

import torch

from megatron_patch import ChatTask, Keys, UserError, key, register_task


@dataclass
class FocalKeys(Keys):
    section = "focal"

    # It changes what is learnt from the rows, so a resume may not change it.
    gamma: float = key(2.0, "Multiplies a token's loss by (1 - its probability) to this power.", affects="rows")

    def validate(self) -> None:
        if not self.gamma >= 1:
            raise UserError(f"focal.gamma={self.gamma} gives no gradient at a probability of 1. Use at least 1.")


class FocalTask(ChatTask):
    def loss(self, losses: torch.Tensor, share: Any) -> torch.Tensor:
        """From the cross-entropy of each label on this rank, to its loss. The loop takes the global batch's mean."""
        doubt = 1 - torch.exp(-losses)
        return doubt.clamp(min=0) ** FocalKeys.of(self.config).gamma * losses


register_task("focal", FocalTask, keys=[FocalKeys])
