"""The kinds of layer in a hybrid decoder: Gated DeltaNet, attention with an output gate, and a shared expert."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from megatron_patch.checkpoint.mapping import Rows, Rule, Shape, rename
from megatron_patch.models.common.layers import Attention, DenseMLP, Experts, Sublayer
from megatron_patch.models.common.mapping import LayerNames, as_norm

if TYPE_CHECKING:
    from megatron_patch.models.common.architecture import StackShape
    from megatron_patch.models.common.stack import Backend


@dataclass(frozen=True)
class DeltaNet(Sublayer):
    """Linear attention. Each value head has a matrix as its state, which decays and is corrected at each token."""

    zero_centred = True  # its stack's norms multiply by 1 + weight

    key_heads: int
    value_heads: int  #: consecutive ones share a key head
    key_dim: int
    value_dim: int
    taps: int  #: of the convolution over queries, keys and values

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def convolved(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.values

    @property
    def projected(self) -> int:
        return self.convolved + 2 * self.value_heads + self.values

    def spec(self, shape: StackShape, backend: Backend) -> Any:
        return backend.delta_net(self)

    def rules(self, shape: StackShape, key: str, layer: str, names: LayerNames) -> Iterator[Rule]:
        module, keys, heads = f"{layer}.linear_attn", self.key_heads * self.key_dim, self.value_heads
        qkv = [keys, keys, self.values]
        parts = {"qkv": qkv, "b": [heads], "a": [heads], "z": [self.values]}
        projections = {f"{module}.in_proj_{part}.weight": sizes for part, sizes in parts.items()}
        yield self._by_key_head(f"{key}.linear_in.weight", projections, (shape.hidden,))
        yield self._by_key_head(f"{key}.convolution", {f"{module}.conv1d.weight": qkv}, (1, self.taps))
        # A new model's heads remember from one token to a thousand.
        for name, least, most in (("A_log", 1, 16), ("dt_bias", 0.001, 0.1)):
            rule = rename(f"{key}.{name}", f"{module}.{name}", (heads,))
            yield replace(rule, drawn_between=(math.log(least), math.log(most)))
        yield rename(f"{key}.norm.weight", f"{module}.norm.weight", (self.value_dim,))
        yield rename(f"{key}.linear_proj.weight", f"{module}.out_proj.weight", (shape.hidden, self.values))

    def _by_key_head(self, key: str, stacks: dict[str, list[int]], columns: Shape) -> Rule:
        """Each key head's rows of all parts lie together, so that any even split holds whole heads.

        `stacks` has, for each source, the rows of the parts that it stacks.
        """
        rows, target = [], 0
        for head in range(self.key_heads):
            for name, sizes in stacks.items():
                for part, size in enumerate(sizes):
                    count = size // self.key_heads
                    rows.append(Rows(name, sum(sizes[:part]) + head * count, target, count))
                    target += count
        sources = {name: (sum(sizes), *columns) for name, sizes in stacks.items()}
        return Rule(key, (target, math.prod(columns)), sources, tuple(rows))

    def weights(self, shape: StackShape) -> int:
        """A token meets the state three times: its key reads it and writes it, and its query reads it."""
        state = self.key_dim * self.values
        return (self.projected + self.values) * shape.hidden + self.taps * self.convolved + 3 * state

    def pair_flops(self, shape: StackShape) -> int:
        return 0

    def saved_values(self, shape: StackShape, adapter_copies: float) -> float:
        return 2 * self.convolved + 64 * self.value_heads + (3 + adapter_copies) * self.values

    def can_shard(self, shape: StackShape, ranks: int) -> bool:
        return self.key_heads % ranks == 0


@dataclass(frozen=True)
class GatedAttention(Attention):
    """Each head's output is multiplied by the sigmoid of a gate, which is projected along with its query."""

    zero_centred = True

    def rules(self, shape: StackShape, key: str, layer: str, names: LayerNames) -> Iterator[Rule]:
        for rule in super().rules(shape, key, layer, names):
            if ".linear_qkv." in rule.key:
                rule = _with_gates(rule, shape)
            yield as_norm(rule, shape) if "_layernorm." in rule.key else rule

    def weights(self, shape: StackShape) -> int:
        return super().weights(shape) + shape.heads * shape.head_dim * shape.hidden

    def saved_values(self, shape: StackShape, adapter_copies: float) -> float:
        return super().saved_values(shape, adapter_copies) + 3 * shape.heads * shape.head_dim


def _with_gates(ungated: Rule, shape: StackShape) -> Rule:
    """The files have each head's query and then its gate. Megatron wants a group's queries, gates, key and value."""
    (query, key, value), size, per_group = ungated.sources, shape.head_dim, shape.heads // shape.kv_heads
    blocks = []
    for group in range(shape.kv_heads):
        heads = range(group * per_group, (group + 1) * per_group)
        blocks += [(query, 2 * head + is_gate) for is_gate in (0, 1) for head in heads]
        blocks += [(key, group), (value, group)]
    rows = tuple(Rows(name, block * size, target * size, size) for target, (name, block) in enumerate(blocks))
    columns = ungated.shape[1:]
    sources = ungated.sources | {query: (2 * shape.heads * size, *columns)}
    return Rule(ungated.key, (len(blocks) * size, *columns), sources, rows)


@dataclass(frozen=True)
class ExpertsWithShared(Experts):
    """Every token also meets a dense MLP of the stack's width, whose output a sigmoid gate scales."""

    def spec(self, shape: StackShape, backend: Backend) -> Any:
        return backend.experts(shape, self, shared=True)

    def rules(self, shape: StackShape, key: str, layer: str, names: LayerNames) -> Iterator[Rule]:
        yield from super().rules(shape, key, layer, names)
        yield from DenseMLP().rules(shape, f"{key}.shared", layer, names)
        yield rename(f"{key}.linear_gate.weight", f"{layer}.mlp.shared_expert_gate.weight", (1, shape.hidden))

    def weights(self, shape: StackShape) -> int:
        return super().weights(shape) + DenseMLP().weights(shape) + shape.hidden

    def saved_values(self, shape: StackShape, adapter_copies: float) -> float:
        shared = DenseMLP().saved_values(shape, adapter_copies) + shape.hidden
        return super().saved_values(shape, adapter_copies) + shared

    def can_shard(self, shape: StackShape, ranks: int) -> bool:
        return DenseMLP().can_shard(shape, ranks)
