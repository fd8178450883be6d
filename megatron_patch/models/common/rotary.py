"""Rotary positions: a micro-batch's table of angles, and the turning of queries and keys."""

from typing import Any

import torch
from torch import Tensor

from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.kernels import rotate


class Rotary:
    def __init__(self, angles: Tensor, magnitude: float = 1.0) -> None:
        """`angles` is fp32 [tokens, half of the channels that turn]."""
        angles = angles.contiguous()
        self.cos, self.sin = angles.cos() * magnitude, angles.sin() * magnitude

    def __call__(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, heads, head_dim] each"""
        return _Rotation.apply(query, key, self)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, table: Rotary) -> tuple[Tensor, Tensor]:
        ctx.table = table
        return rotate(query, key, table.cos, table.sin, 1)

    @staticmethod
    def backward(ctx: Any, query: Tensor, key: Tensor) -> tuple[Tensor | None, ...]:
        return *rotate(query, key, ctx.table.cos, ctx.table.sin, -1), None


class RotaryTable:
    def __init__(self, shape: DecoderShape, device: torch.device) -> None:
        self.theta, self.scaling, self.width = shape.rope_theta, shape.rope_scaling, 2 * len(shape.rope_axes)
        self.axes = torch.tensor(shape.rope_axes, device=device)
        exponents = torch.arange(0, self.width, 2, dtype=torch.float32) / self.width
        self.exponents = exponents.to(device)
        self.short, self.long = (each.to(device) for each in self._fixed_frequencies(self.theta**exponents))

    def __call__(self, positions: Tensor, extents: Tensor) -> Rotary:
        """[axes, tokens], and for each token its sample's highest position plus one."""
        angles = positions[self.axes].T.float() * self._frequencies(extents[:, None])
        return Rotary(angles, self.scaling.magnitude)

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
