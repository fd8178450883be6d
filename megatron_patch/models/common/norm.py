"""Norms that work under sequence parallelism, which Megatron's torch norms refuse.

On a GPU, one kernel does the whole backward pass, and adds in the gradient of the residual that went round the norm.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from megatron_patch.models.common import kernels
from megatron_patch.models.common.linear import added_to_buffer, as_matrix

_TILE_VALUES = 4096
_MOST_PROGRAMS = 264  #: two for each of an H100's processors. Each adds up the weight's gradient over its rows


class Norm(torch.nn.Module):
    """An RMSNorm or a LayerNorm, as the config says."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.bias = None if config.normalization == "RMSNorm" else torch.nn.Parameter(torch.zeros_like(self.weight))
        for parameter in self.parameters():
            # Each rank sees a part of the sequence, so Megatron must sum this gradient over them.
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor, with_residual: bool = False) -> Any:
        """`with_residual` also returns `hidden`, for the connection that goes round the norm."""
        if kernels.uses_triton(hidden):
            normed, hidden = _Norm.apply(hidden.contiguous(), self.weight, self.bias, self.eps)
        else:
            normed = _normalised(hidden, self.weight, self.bias, self.eps)
        return (normed, hidden) if with_residual else normed


class ChannelNorm(Norm):
    """A norm of queries or keys over all their heads together, so these must be on one rank."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        assert config.tensor_model_parallel_size == 1, "a norm over all heads cannot be sharded"
        super().__init__(config, config.num_attention_heads * hidden_size, eps)
        self.bias = None

    def forward(self, heads: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(heads.flatten(-2)).view(heads.shape)


def _normalised(hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is None:
        return F.rms_norm(hidden, weight.shape, weight, eps)
    return F.layer_norm(hidden, weight.shape, weight, bias, eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        ctx.parameters, ctx.eps = (weight,) if bias is None else (weight, bias), eps
        ctx.save_for_backward(hidden)
        ctx.set_materialize_grads(False)
        return _normalised(hidden, weight, bias, eps), hidden

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, residual: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden,), parameters = ctx.saved_tensors, ctx.parameters
        rows, width = as_matrix(hidden).shape
        block = triton.next_power_of_2(width)
        tile_rows = max(1, _TILE_VALUES // block)
        programs = min(_MOST_PROGRAMS, triton.cdiv(rows, tile_rows))
        gradient, sums = torch.empty_like(hidden), hidden.new_empty(len(parameters), programs, width, dtype=torch.float)
        above = upstream.contiguous(), None if residual is None else residual.contiguous()
        sizes = len(parameters) == 2, width, tile_rows, block
        _backward[(programs,)](hidden, parameters[0], *above, gradient, sums, rows, ctx.eps, *sizes, num_warps=8)
        of_parameters: list[Tensor | None] = [None, None]
        for index, parameter in enumerate(parameters):
            if parameter.requires_grad:
                kernels.add_rows(parameter.main_grad, sums[index])
                of_parameters[index] = added_to_buffer(parameter)
        return gradient, *of_parameters, None


@triton.jit(do_not_specialize=["rows"])
def _backward(
    hidden: tl.tensor,
    weight: tl.tensor,
    upstream: tl.tensor,
    residual: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, programs, columns = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    scale = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]
    of_weight, of_bias = tl.full((TILE_ROWS, BLOCK), 0.0, tl.float32), tl.full((TILE_ROWS, BLOCK), 0.0, tl.float32)
    first = program * TILE_ROWS
    while first < rows:
        own = (first + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        places, real = own * WIDTH + columns[None, :], (own < rows) & (columns[None, :] < WIDTH)
        values = tl.load(hidden + places, real, 0.0).to(tl.float32)
        above = tl.load(upstream + places, real, 0.0).to(tl.float32)
        result = tl.load(residual + places, real, 0.0).to(tl.float32) if residual is not None else 0.0
        scaled = above * scale
        if CENTRED:
            values = tl.where(real, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
            scaled -= tl.sum(scaled, 1)[:, None] / WIDTH
            of_bias += above
        inverse = 1 / tl.sqrt(tl.sum(values * values, 1)[:, None] / WIDTH + eps)
        normed = values * inverse
        result += inverse * (scaled - normed * (tl.sum(above * scale * normed, 1)[:, None] / WIDTH))
        tl.store(gradient + places, result, real)
        of_weight += above * normed
        first += programs * TILE_ROWS
    tl.store(sums + program * WIDTH + columns, tl.sum(of_weight, 0), columns < WIDTH)
    if CENTRED:
        tl.store(sums + (programs + program) * WIDTH + columns, tl.sum(of_bias, 0), columns < WIDTH)
