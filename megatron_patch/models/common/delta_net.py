"""The Gated DeltaNet layer. Megatron's own runs only on a GPU, and only with one release of flash-linear-attention.

Tensor parallelism splits its key heads. Context parallelism splits them further, between its two projections, so that
each rank has all the tokens of some heads.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_to_all, set_tensor_model_parallel_attributes
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from megatron_patch.models.common.attention import Segments, to_device
from megatron_patch.models.common.blocks import Plan, project_gated
from megatron_patch.models.common.context import ContextSplit
from megatron_patch.models.common.delta_rule import choose_kernels
from megatron_patch.models.common.hybrid import DeltaNet
from megatron_patch.models.common.linear import RowLinear


class GatedDeltaNet(MegatronModule):
    def __init__(
        self, config: Any, sizes: DeltaNet, column_linear: Any, device: str, pg_collection: Any, **_: Any
    ) -> None:
        super().__init__(config)
        self.sizes, self.tp_group = sizes, pg_collection.tp
        self._kernels = choose_kernels(torch.device(device), config.params_dtype)
        options = {"config": config, "init_method": config.init_method, "tp_group": self.tp_group}
        options |= {"bias": False, "skip_bias_add": False, "is_expert": False}
        self.linear_in = column_linear(config.hidden_size, sizes.projected, gather_output=False, **options)
        self.convolution = self._sharded(sizes.convolved, sizes.taps)
        self.A_log, self.dt_bias = self._sharded(sizes.value_heads), self._sharded(sizes.value_heads)
        self.norm = torch.nn.RMSNorm(sizes.value_dim, eps=config.layernorm_epsilon, dtype=config.params_dtype)
        # All heads share it, and each rank has other heads.
        self.norm.weight.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
        self.linear_proj = RowLinear(sizes.values, config.hidden_size, input_is_parallel=True, **options)

    def _sharded(self, rows: int, *columns: int) -> torch.nn.Parameter:
        values = torch.empty(rows // self.tp_group.size(), *columns, dtype=self.config.params_dtype)
        set_tensor_model_parallel_attributes(parameter := torch.nn.Parameter(values), True, 0, 1)
        return parameter

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> dict[str, Any]:
        own = dict(self.named_parameters(recurse=False))
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        sharded = make_sharded_tensors_for_checkpoint(own, prefix, dict.fromkeys(own, 0), sharded_offsets, **groups)
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | sharded

    def forward(self, hidden: Tensor, plan: Plan) -> tuple[Tensor, None]:
        sizes, (projected, _) = self.sizes, self.linear_in(hidden)
        width, gates = sizes.projected // sizes.key_heads, sizes.values // sizes.key_heads
        mixed, gate = projected.view(len(projected), -1, width).split([width - gates, gates], dim=2)
        weights: list[Tensor] = [self.convolution, self.A_log, self.dt_bias]
        if (context := plan.context) is None:
            output = self._mix(mixed, weights, plan.segments)
        else:
            weights = [weight.chunk(context.group.size())[context.group.rank()] for weight in weights]
            output = _by_tokens(self._mix(_by_heads(mixed, context), weights, plan.segments), context)
        inner = torch.stack([gate, self.norm(output).reshape(gate.shape)], dim=1)
        return project_gated(self.linear_proj, inner.view(len(inner), 1, -1))

    def _mix(self, mixed: Tensor, weights: list[Tensor], segments: Segments) -> Tensor:
        """[tokens, key heads, each one's q, k, v, b and a] -> [tokens, value heads, channels]"""
        sizes, (convolution, log_rate, bias), (tokens, heads, width) = self.sizes, weights, mixed.shape
        sharers = sizes.value_heads // sizes.key_heads
        qkv, b, a = (part.flatten(1) for part in mixed.split([width - 2 * sharers, sharers, sharers], dim=2))
        qkv = self._kernels.convolve(qkv, convolution, segments).view(tokens, heads, -1)
        query, key, value = qkv.split([sizes.key_dim, sizes.key_dim, sharers * sizes.value_dim], dim=2)
        decay = -log_rate.float().exp() * F.softplus(a.float() + bias.float())
        value = value.reshape(tokens, -1, sizes.value_dim)
        return self._kernels.recur(query, key, value, decay, b.sigmoid(), segments)


def _by_heads(own: Tensor, split: ContextSplit) -> Tensor:
    """[this rank's tokens, heads, channels] -> [all tokens in their order, this rank's heads, channels]"""
    for_each_rank = own.unflatten(1, (split.group.size(), -1)).transpose(0, 1).flatten(0, 1)
    return all_to_all(split.group, for_each_rank).index_select(0, _orders(split, own.device)[1])


def _by_tokens(whole: Tensor, split: ContextSplit) -> Tensor:
    """The way back."""
    from_each_rank = all_to_all(split.group, whole.index_select(0, _orders(split, whole.device)[0]))
    return from_each_rank.unflatten(0, (split.group.size(), -1)).transpose(0, 1).flatten(1, 2)


@functools.lru_cache(maxsize=1)
def _orders(split: ContextSplit, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ranks' tokens end to end, as places among the samples' tokens; and the reverse."""
    held = torch.cat(split.held)
    return to_device(held, device), to_device(held.argsort(), device)
