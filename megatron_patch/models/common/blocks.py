"""A transformer layer and its two halves: Megatron's modules, with forward passes that hold only what training needs.

Megatron's own also serve inference, offloading and CUDA graphs, which costs host time in every layer.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_patch.models.common.attention import Segments, attend
from megatron_patch.models.common.context import ContextSplit
from megatron_patch.models.common.linear import RowLinear, SwiGLU
from megatron_patch.models.common.rotary import Rotary


@dataclass(kw_only=True)
class Plan:
    """What the layers of a stack need to know of one micro-batch. It reaches them as Megatron's `packed_seq_params`."""

    rotary: Rotary | None = None
    segments: Segments
    causal: bool
    by_layer: dict[int, Segments] = field(default_factory=dict)  #: layers, from 0, with segments of their own
    context: ContextSplit | None = None  #: set when the tokens are this rank's share under context parallelism
    recomputed: int = 0  #: how many of the next layers that have a backward pass keep only their input for it
    recomputes_mlps: bool = False  #: in the other layers


class Layer(TransformerLayer):
    learns = True  #: False where neither its weights nor their adapters train

    def forward(self, hidden: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        plan = packed_seq_params
        if plan.recomputed and self._has_backward_pass(hidden):
            plan.recomputed -= 1
            return _recomputed(lambda hidden: self.feed_forward(self.attend(hidden, plan), plan), hidden), None
        hidden = self.attend(hidden, plan)
        if plan.recomputes_mlps and self._has_backward_pass(hidden):
            return _recomputed(lambda hidden: self.feed_forward(hidden, plan), hidden), None
        return self.feed_forward(hidden, plan), None

    def attend(self, hidden: Tensor, plan: Any) -> Tensor:
        return hidden + _summed(*self.self_attention(self.input_layernorm(hidden), plan))

    def feed_forward(self, hidden: Tensor, plan: Any) -> Tensor:
        return hidden + _summed(*self.mlp(self.pre_mlp_layernorm(hidden)))

    def _has_backward_pass(self, hidden: Tensor) -> bool:
        return torch.is_grad_enabled() and (self.learns or hidden.requires_grad)


def _recomputed(function: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    # Megatron's checkpoint silently gives the weights no gradient unless its input wants one.
    return tensor_parallel.checkpoint(
        function, False, hidden if hidden.requires_grad else hidden.detach().requires_grad_()
    )


def _summed(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output + bias


class SegmentAttention(SelfAttention):
    def forward(self, hidden: Tensor, plan: Plan) -> tuple[Tensor, Tensor | None]:
        segments = plan.by_layer.get(self.layer_number - 1, plan.segments)
        projected = self.get_query_key_value_tensors(hidden, output_gate=self.config.attention_output_gate)
        query, key, value, *gate = (heads.squeeze(1) for heads in projected)
        if plan.rotary is not None:
            query, key = plan.rotary(query, key)
            value = value.contiguous()  # as a view, it would keep the queries and keys from before their turn
        if plan.context is None:
            output = attend(query, key, value, segments, plan.causal)
        else:
            output = plan.context.attend(query, key, value)
        if gate:
            output = output * gate[0].sigmoid()
        return self.linear_proj(output.reshape(len(output), 1, -1))


class FeedForward(MLP):
    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        if not (self.config.gated_linear_unit and self.activation_func is F.silu):
            return super().forward(hidden)
        return project_gated(self.linear_fc2, self.linear_fc1(hidden)[0])


def project_gated(linear: RowLinear, inner: Tensor) -> tuple[Tensor, None]:
    """`inner` is still to go through SwiGLU."""
    if linear._forward_hooks:  # such as an adapter, which must see the layer's true input
        return linear(SwiGLU.apply(inner))
    return linear(inner, gated=True)
