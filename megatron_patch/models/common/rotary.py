"""A decoder's rotary frequencies, under each kind of scaling."""

import torch
from torch import Tensor

from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.attention import Rotary
from megatron_patch.models.common.sequence import RankShare


class RotaryTable:
    def __init__(self, shape: DecoderShape, device: torch.device) -> None:
        self.theta, self.scaling, self.width = shape.rope_theta, shape.rope_scaling, 2 * len(shape.rope_axes)
        self.axes = torch.tensor(shape.rope_axes, device=device)
        exponents = torch.arange(0, self.width, 2, dtype=torch.float32) / self.width
        self.exponents = exponents.to(device)
        self.short, self.long = (each.to(device) for each in self._fixed_frequencies(self.theta**exponents))

    def __call__(self, share: RankShare, dtype: torch.dtype) -> Rotary:
        angles = share.positions[self.axes].T.float() * self._frequencies(share.extents[:, None])
        return Rotary(angles, dtype, self.scaling.magnitude)

    def _fixed_frequencies(self, periods: Tensor) -> tuple[Tensor, Tensor]:
        """For samples within the original length, and for longer ones."""
        scaling = self.scaling
        if scaling.kind == "longrope":
            short, long = (1.0 / (torch.tensor(factors) * periods) for factors in (scaling.short, scaling.long))
            return short, long
        frequencies = torch.tensor(scaling.frequencies, dtype=torch.float32) if scaling.frequencies else 1.0 / periods
        return frequencies, frequencies

    def _frequencies(self, extents: Tensor) -> Tensor:
        """Each token follows its own sample, so what else is in the micro-batch changes nothing."""
        scaling = self.scaling
        if scaling.kind == "longrope":
            return torch.where(extents > scaling.original_length, self.long, self.short)
        if scaling.kind == "dynamic":
            stretch = scaling.factor * extents.clamp(min=scaling.original_length) / scaling.original_length
            theta = self.theta * (stretch - (scaling.factor - 1)) ** (self.width / (self.width - 2))
            return 1.0 / theta**self.exponents
        return self.short
