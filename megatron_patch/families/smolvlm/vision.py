"""SmolVLM's tower: SigLIP, a pixel shuffle and one linear layer."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_patch.families.smolvlm.family import SiglipShape
from megatron_patch.models.common.attention import AttentionPlan, Segments
from megatron_patch.models.common.tower import Frames, PatchEmbedding, Tower
from megatron_patch.runtime.groups import Groups


class Siglip(Tower):
    """Patches arrive square by square. With the position table in that order too, the pixel shuffle is a mere view."""

    shape: SiglipShape

    def __init__(self, shape: SiglipShape, groups: Groups, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(shape, groups)
        dtype = self.config.params_dtype
        self.smallest_grid = (shape.side, shape.side)
        self.positions = torch.nn.Parameter(torch.empty(shape.side**2, shape.hidden, dtype=dtype))
        self.patch_embedding = PatchEmbedding(shape, mean, std, dtype, bias=True)
        self.blocks = self.build_blocks(final_norm=True)
        # Whole on every tensor-parallel rank: it is under 1% of the tower's work.
        linear = torch.nn.Linear(shape.merged_hidden, shape.out_hidden, bias=False, dtype=dtype)
        self.projector = torch.nn.Sequential(OrderedDict(linear=linear))

    def encode(self, media: list[Frames]) -> Tensor:
        shape = self.shape
        patches = torch.cat([self.patch_embedding(frames.patches) for frames in media if frames.grids])
        tiles = patches.view(-1, shape.side**2, shape.hidden) + self.by_square(self.positions, shape.side)
        lengths = [shape.side**2] * len(tiles) + self.padding(len(patches))
        plan = AttentionPlan(segments=Segments(lengths, self.groups.device), causal=False)
        (output,) = self.transform(tiles.flatten(0, 1), plan)
        return self.projector(output.reshape(-1, shape.merged_hidden))
