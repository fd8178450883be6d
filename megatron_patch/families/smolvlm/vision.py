"""SmolVLM's tower: SigLIP, a pixel shuffle and one linear layer."""

from collections import OrderedDict
from collections.abc import Sequence

import torch

from megatron_patch.families.smolvlm.family import SiglipShape
from megatron_patch.models.common.tower import ViT
from megatron_patch.runtime.groups import Groups


class Siglip(ViT):
    def __init__(self, shape: SiglipShape, groups: Groups, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(shape, groups, mean, std)
        # Whole on every tensor-parallel rank: it is under 1% of the tower's work.
        linear = torch.nn.Linear(shape.merged_hidden, shape.out_hidden, bias=False, dtype=self.config.params_dtype)
        self.projector = torch.nn.Sequential(OrderedDict(linear=linear))
