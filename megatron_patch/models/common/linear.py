"""Megatron's linear layers, with weight gradients that go straight into its buffers on any device, without Apex.

Where a layer need not overlap its multiply with communication, it also adds its bias within the multiply, and can
take a gated activation in, whose output then need not be kept.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.fusions import fused_embedding_wgrad
from megatron.core.tensor_parallel import layers
from torch import Tensor

from megatron_patch.models.common.kernels import add_product, swiglu, swiglu_backward


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        if self.tp_group.size() > 1:
            return super().forward(inputs)
        return _Linear.apply(inputs, self.weight, self.bias, False), None


class RowLinear(tensor_parallel.RowParallelLinear):
    def forward(self, inputs: Tensor, gated: bool = False) -> tuple[Tensor, None]:
        """With `gated`, the inputs are still to go through SwiGLU."""
        if self.tp_group.size() == 1:
            return _Linear.apply(inputs, self.weight, self.bias, gated), None
        partial = _Linear.apply(inputs, self.weight, None, gated)
        if self.sequence_parallel:
            output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(partial, self.tp_group)
        else:
            output = tensor_parallel.reduce_from_tensor_model_parallel_region(partial, self.tp_group)
        return output if self.bias is None else output + self.bias, None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: Tensor) -> Tensor:
        ctx.save_for_backward(inner)
        return swiglu(as_matrix(inner)).view(*inner.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (inner,) = ctx.saved_tensors
        return swiglu_backward(as_matrix(inner), as_matrix(upstream), redo=False).view(inner.shape)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
        ctx.weight, ctx.gated, ctx.shape, rows = weight, gated, inputs.shape, as_matrix(inputs)
        ctx.save_for_backward(rows if gated or weight.requires_grad else None)
        return F.linear(swiglu(rows) if gated else rows, weight, bias).view(*inputs.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), weight, upstream = ctx.saved_tensors, ctx.weight, as_matrix(upstream)
        wants_inputs, wants_weight, wants_bias, _ = ctx.needs_input_grad
        gradient = upstream @ weight if wants_inputs or ctx.gated else None
        if ctx.gated and gradient is not None:
            gradient, rows = swiglu_backward(rows, gradient, redo=wants_weight), gradient
        if wants_weight:
            add_product(weight.main_grad, upstream.T, rows)
        return (
            None if gradient is None else gradient.view(ctx.shape),
            added_to_buffer(weight) if wants_weight else None,
            upstream.sum(dim=0) if wants_bias else None,
            None,
        )


def added_to_buffer(weight: Any) -> Tensor:
    """What a backward pass returns for a gradient that it has put into `main_grad`: a zero without storage, so that
    Megatron's hooks fire."""
    weight.grad_added_to_main_grad = True
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])


def _add_lookups(ids: Tensor, upstream: Tensor, total: Tensor) -> None:
    """Sums each token's rows in one place first, since a GPU's `index_add_` would add them in any order."""
    ordered = ids.flatten().sort().values
    places = torch.searchsorted(ordered, ids.flatten())
    sums = torch.ops.aten.embedding_dense_backward(as_matrix(upstream).float(), places, len(places), -1, False)
    total.index_add_(0, ordered, sums)


# Megatron's own layers get the same: it would take Apex for the first, and has a kernel for few sizes of the second.
layers._grad_accum_fusion_available = True
layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
    wgrad_gemm_accum_fp32=lambda inputs, upstream, total: add_product(total, upstream.T, inputs)
)
fused_embedding_wgrad.can_accumulate_embedding_wgrad = lambda *_: True
fused_embedding_wgrad.accumulate_embedding_wgrad = _add_lookups
