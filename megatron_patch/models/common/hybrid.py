"""The kinds of layer in a hybrid decoder: Gated DeltaNet, attention with an output gate, and a shared expert."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from megatron_patch.checkpoint.mapping import Rows, Rule, Shape, rename
from megatron_patch.models.common.footprint import Footprint, Split, Usage, chain
from megatron_patch.models.common.layers import Attention, DenseMLP, Experts, Sublayer
from megatron_patch.models.common.mapping import LayerNames, as_norm

if TYPE_CHECKING:
    from megatron_patch.models.common.architecture import StackShape
    from megatron_patch.models.common.stack import Backend

CHUNK = 64  #: the tokens between two states that the recurrence makes, in torch and in flash-linear-attention


@dataclass(frozen=True)
class DeltaNet(Sublayer):
    """Linear attention. Each value head has a matrix as its state, which decays and is corrected at each token."""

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

    def footprint(self, shape: StackShape, usage: Usage) -> Footprint:
        # Context-parallel ranks trade tokens for heads, which leaves each with as many values.
        own = replace(usage, rows=usage.rows / usage.shards)
        projected, convolved, values = own.size(self.projected), own.size(self.convolved), own.size(self.values)
        # A plan takes it that a GPU will have flash-linear-attention. A run knows.
        has_kernels = usage.on_gpu and (not torch.cuda.is_initialized() or importlib.util.find_spec("fla"))
        mixing = self._in_kernels(own) if has_kernels and usage.value_bytes == 2 else self._in_torch(own)
        # With one key head on a rank, the convolution's input is a view of all that came to it.
        source = projected - values * (usage.context > 1)
        is_view = self.key_heads == usage.shards * usage.context
        convolution = own.step(
            convolved, convolved, source if is_view else convolved, backward=2 * own.fp32(self.convolved)
        )
        norm = own.norm("norm", self.values, "RMSNorm", self.value_heads)
        inner = chain(
            chain(convolution, mixing).beside(forward=source * (usage.context > 1), backward=values),
            norm,
            usage.gated_linear("linear_proj", self.values, shape.hidden).beside(forward=values),
        )
        return chain(usage.column_linear("linear_in", shape.hidden, self.projected), inner.beside(forward=projected))

    def _in_kernels(self, own: Usage) -> Footprint:
        """flash-linear-attention keeps q, k, v and one matrix for each chunk. Its backward pass makes the states
        again, and holds them with their gradients, four tensors like v, and four like k for each value head."""
        convolved, values = own.size(self.convolved), own.size(self.values)
        states, keys = own.size(self.key_dim * self.values / CHUNK), own.size(self.value_heads * self.key_dim)
        kept = convolved + own.size(self.value_heads * CHUNK)
        return own.step(
            convolved, values, kept, convolved + states + keys + 2 * values, 2 * states + 4 * (keys + values)
        )

    def _in_torch(self, own: Usage) -> Footprint:
        """`_delta_rule` and the steps before it, in fp32 and with each sample padded to whole chunks."""
        padded = sum(-(-span // CHUNK) * CHUNK for span in own.spans) / max(sum(own.spans), 1)
        chunked = replace(own, rows=own.rows * padded)
        square, keys, values = (chunked.fp32(self.value_heads * size) for size in (CHUNK, self.key_dim, self.value_dim))
        cut, convolved = chunked.fp32(self.convolved), own.size(self.convolved)
        states = chunked.fp32(self.key_dim * self.values / CHUNK)
        # SiLU keeps its input, and the scaling to length 1 keeps the queries and keys.
        before = convolved + (own.widened(self.convolved - self.values) or convolved)
        # Seven matrices for each value head's chunk and two for each key head's; three decayed queries and keys; what
        # each token would write, and writes.
        rule = cut + 7 * square + chunked.fp32(2 * self.key_heads * CHUNK) + 3 * keys + 2 * values + states
        if not own.has_backward:
            return Footprint(0, convolved + own.fp32(self.convolved) + cut + 5 * square + 3 * keys + 2 * values, 0)
        kept = before + rule + chunked.fp32(8 * self.value_heads)  # with the decays and beta
        return Footprint(kept, kept + cut + square + 2 * values, kept + 2 * square + 3 * keys)

    def split(self, name: str) -> Split:
        return None if name == "norm.weight" else "tensor"

    def can_shard(self, shape: StackShape, ranks: int) -> bool:
        return self.key_heads % ranks == 0


def delta_nets(shape: StackShape) -> set[DeltaNet]:
    return {sublayer for sublayer in shape.sublayers if isinstance(sublayer, DeltaNet)}


@dataclass(frozen=True)
class GatedAttention(Attention):
    """Each head's output is multiplied by the sigmoid of a gate, which is projected along with its query."""

    def rules(self, shape: StackShape, key: str, layer: str, names: LayerNames) -> Iterator[Rule]:
        for rule in super().rules(shape, key, layer, names):
            if ".linear_qkv." in rule.key:
                rule = _with_gates(rule, shape)
            yield as_norm(rule, shape) if "_layernorm." in rule.key else rule

    def weights(self, shape: StackShape) -> int:
        return super().weights(shape) + shape.heads * shape.head_dim * shape.hidden

    def footprint(self, shape: StackShape, usage: Usage) -> Footprint:
        all_heads = shape.heads * shape.head_dim
        output = usage.size(all_heads / usage.shards)
        # The product keeps both of its factors. The gates wait for it.
        gating = usage.step(output, output, kept=2 * output, forward=2 * output, backward=output)
        attention = self._up_to_heads(shape, usage, is_output_kept=True, gates=shape.heads).beside(output, output)
        return chain(attention, gating, usage.row_linear("linear_proj", all_heads, shape.hidden))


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

    def footprint(self, shape: StackShape, usage: Usage) -> Footprint:
        within, stream = usage.within("shared"), usage.own.size(shape.hidden)
        shared = DenseMLP().footprint(shape, within).beside(stream, stream * usage.has_backward)
        if usage.has_backward and within.keeps_input("linear_fc1"):  # the router keeps the same tensor
            shared = Footprint(*(size - stream for size in shared))
        return chain(super().footprint(shape, usage), shared, usage.step(stream, stream, kept=stream, backward=stream))

    def split(self, name: str) -> Split:
        return DenseMLP().split(name.removeprefix("shared.")) if name.startswith("shared.") else super().split(name)

    def can_shard(self, shape: StackShape, ranks: int) -> bool:
        return DenseMLP().can_shard(shape, ranks)
