"""A convolutional patch embedding as one matrix multiply on uint8 patches."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patch.models.common.architecture import TowerShape


class PatchEmbedding(torch.nn.Module):
    """Normalisation, and the repeat of a still image in time, are folded into the weight at each call.

    The fold is differentiable, so the stored weight and its gradient are those of the convolution.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, shape: TowerShape, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype, bias: bool = False
    ) -> None:
        """`mean` and `std` are per channel, in 0-255 units."""
        super().__init__()
        self.kernel = (shape.channels, shape.temporal_patch, shape.patch**2)
        values = shape.channels * shape.temporal_patch * shape.patch**2
        self.weight = torch.nn.Parameter(torch.empty(shape.hidden, values, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.empty(shape.hidden, dtype=dtype)) if bias else None
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32)[:, None], persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32)[:, None], persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        """uint8 [patches, channels * (time) * patch * patch] -> [patches, hidden]"""
        channels, dtype = self.kernel[0], self.weight.dtype
        weight = self.weight.float().unflatten(1, self.kernel)
        if patches.shape[1] < self.weight.shape[1]:
            weight = weight.sum(dim=2)
        weight = weight.flatten(2) / self.std
        # Whole levels are taken off the pixels, which is exact even in bf16. Left to the bias, they would have to
        # cancel against a large product, and lose precision.
        levels = self.mean.round()
        centred = patches.unflatten(1, (channels, -1)).to(dtype).sub_(levels.to(dtype))
        bias = (weight * (levels - self.mean)).sum(dim=(1, 2))
        if self.bias is not None:
            bias = bias + self.bias
        return F.linear(centred.flatten(1), weight.flatten(1).to(dtype), bias.to(dtype))
