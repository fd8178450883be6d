"""A mixture of experts: Megatron's layer, router and all-to-all dispatcher around grouped matrix multiplies.

All ranks of an expert group must run the same layers in the same order, forward, backward and in recomputation.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megatron_patch.models.common.attention import to_device
from megatron_patch.models.common.layers import Experts
from megatron_patch.models.common.linear import SwiGLU


def expert_settings(experts: Experts, ranks: int) -> dict[str, Any]:
    """For Megatron's configuration. Without a capacity factor, it drops no token."""
    return {
        "num_moe_experts": experts.count,
        "moe_router_topk": experts.per_token,
        "moe_ffn_hidden_size": experts.ffn,
        "moe_router_pre_softmax": not experts.normalised,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",  # each of its kinds depends on how a batch is split
        "moe_token_dispatcher_type": "alltoall",
        "expert_model_parallel_size": ranks,
        "expert_tensor_parallel_size": 1,
    }


class ExpertLoad:
    """How the tokens of one global batch spread over the experts, and the balance loss that follows from it.

    That loss is transformers': the number of experts times the sum, over them, of an expert's choices per token times
    its mean probability. Both means are over all tokens in all layers, so the choices of the whole batch must be
    counted before any backward pass.
    """

    def __init__(self, experts: Experts, layers: int, device: torch.device) -> None:
        self._experts = experts
        self._sums = torch.zeros(2, layers, experts.count, dtype=torch.float64, device=device)
        self.choices, self.probabilities = self._sums
        #: Once it is set, the weighted loss's gradient for any token's probability of each expert.
        self.slopes: Tensor | None = None

    def add_up(self) -> None:
        """Over all ranks. Each token of each layer is on just one of them."""
        dist.all_reduce(self._sums)

    def start_balancing(self, coefficient: float) -> None:
        self.slopes = (coefficient * self._unweighted_slopes()).float()

    def balance_loss(self) -> Tensor:
        """Without its coefficient. An even spread gives the number of experts per token."""
        return self._unweighted_slopes() @ self.probabilities.sum(dim=0)

    def busiest_share(self) -> Tensor:
        """Of the tokens, those that go to the busiest expert of any layer."""
        tokens = self.choices.sum(dim=1).max() / self._experts.per_token
        return self.choices.max() / tokens.clamp(min=1)

    def _unweighted_slopes(self) -> Tensor:
        rows = (self.choices.sum() / self._experts.per_token).clamp(min=1)
        return self._experts.count * self.choices.sum(dim=0) / rows**2


@dataclass
class Routing:
    """One micro-batch's part in a load."""

    load: ExpertLoad
    tokens: Tensor  #: [this rank's rows]: how many each stands for, which is 0 for padding
    counted: set[int] = field(default_factory=set)  #: layers, which recomputation must not count again


class Router(TopKRouter):
    def routing(self, logits: Tensor, packed_seq_params: Routing | None = None, **_: Any) -> tuple[Tensor, Tensor]:
        """-> [rows, experts] twice: the weights of the chosen experts, and which those are"""
        weights, chosen = super().routing(logits)
        if (routing := packed_seq_params) is None:
            return weights, chosen
        load, tokens, layer = routing.load, routing.tokens[:, None], self.layer_number - 1

        def summed_probabilities() -> Tensor:
            return (logits.view(chosen.shape).softmax(dim=1).where(tokens > 0, 0) * tokens).sum(dim=0)

        if load.slopes is not None:
            return MoEAuxLossAutoScaler.apply(weights, summed_probabilities() @ load.slopes), chosen
        if layer not in routing.counted:
            routing.counted.add(layer)
            with torch.no_grad():
                load.choices[layer] += (chosen * tokens).sum(dim=0)
                load.probabilities[layer] += summed_probabilities()
        return weights, chosen


class GroupedLinear(torch.nn.Module):
    """It has no weight of its own. As a module, it can take an adapter's hook."""

    def forward(self, inputs: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
        """`inputs` are sorted by expert, each one's rows stop at its entry of `ends`, and `weight` has a row each."""
        return F.grouped_mm(inputs, weight.view(len(weight), -1, inputs.shape[1]).mT, offs=ends)


class GroupedExperts(torch.nn.Module):
    """This rank's experts. Each is one row of both weights: a matrix as a linear layer has it, flattened."""

    def __init__(self, count: int, config: Any, pg_collection: Any, device: str, **_: Any) -> None:
        super().__init__()
        self.config, self._groups = config, pg_collection
        entries = config.moe_ffn_hidden_size * config.hidden_size
        self.weight1 = torch.nn.Parameter(torch.empty(count, 2 * entries, dtype=config.params_dtype, device=device))
        self.weight2 = torch.nn.Parameter(torch.empty(count, entries, dtype=config.params_dtype, device=device))
        for weight in self.parameters():
            # Or Megatron would add up the gradients of different experts.
            weight.allreduce = False  # type: ignore[attr-defined]
        self.linear_fc1, self.linear_fc2 = GroupedLinear(), GroupedLinear()

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`counts` has each expert's tokens, on the CPU. `weights` has the router's factor for each token."""
        if not len(tokens):  # kernels need a row, and the other ranks wait for this one's backward pass
            one_for_the_last = F.pad(counts[1:], (0, 1), value=1)
            padded, _ = self.forward(F.pad(tokens, (0, 0, 0, 1)), one_for_the_last, F.pad(weights, (0, 1)))
            return padded[:0], None
        ends = to_device(counts.cumsum(0, dtype=torch.int32), tokens.device)
        inner = SwiGLU.apply(self.linear_fc1(tokens, self.weight1, ends))
        return self.linear_fc2(inner * weights.to(inner.dtype)[:, None], self.weight2, ends), None

    def sharded_state_dict(self, prefix: str = "", *_: Any, **__: Any) -> dict[str, ShardedTensor]:
        rows, replica = (0, self._groups.ep.rank(), self._groups.ep.size()), (0, 0, self._groups.expt_dp.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(prefix + name, weight, rows, replica_id=replica)
            for name, weight in self.named_parameters(recurse=False)
        }


class ExpertLayer(MoELayer):
    def __init__(self, config: Any, device: str, **options: Any) -> None:
        experts = functools.partial(GroupedExperts, device=device)
        super().__init__(config, MoESubmodules(experts, router=Router), **options)

    def forward(self, hidden: Tensor, routing: Routing | None = None, rows: Tensor | None = None) -> Tensor:
        """With `rows`, only those meet the experts and are returned. The router sees all, for the load."""
        weights, chosen = self.route(hidden, packed_seq_params=routing)
        if rows is not None:
            hidden, weights, chosen = (each.index_select(0, rows) for each in (hidden, weights, chosen))
        output, _ = self.routed_experts_compute(*self.dispatch(*self.preprocess(hidden, weights, chosen)))
        return self.postprocess(self.combine(output), None)
