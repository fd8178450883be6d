"""The kinds of layer that a stack is made of, each with its Megatron spec, its mapping rules and its costs.

Nothing here imports Megatron, so that a model can be planned and mapped without it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from megatron_patch.checkpoint.mapping import Rows, Rule, gated, qkv, rename
from megatron_patch.models.common.footprint import Footprint, Split, Usage, chain, keeping
from megatron_patch.models.common.mapping import LayerNames, linear_rules

if TYPE_CHECKING:
    from megatron_patch.models.common.architecture import StackShape
    from megatron_patch.models.common.stack import Backend


class Sublayer(Protocol):
    """What follows one of a layer's two norms. It must be hashable, and `shape` is that of its stack."""

    #: That tokens meet only in `attend`, so that a sample can go on from the first tokens of another.
    shares_prefixes: ClassVar[bool] = False

    def spec(self, shape: StackShape, backend: Backend) -> Any:
        """What Megatron builds in the layer's `self_attention` or `mlp` slot."""

    def rules(self, shape: StackShape, key: str, layer: str, names: LayerNames) -> Iterator[Rule]:
        """`key` is the slot's name in Megatron, and `layer` the whole layer's in transformers."""

    def weights(self, shape: StackShape) -> int:
        """The matrix entries that each token meets."""

    def pair_flops(self, shape: StackShape) -> int:
        """The forward work for each pair of tokens of which one attends to the other."""

    def footprint(self, shape: StackShape, usage: Usage) -> Footprint:
        """Its activations, with its input. By default a guess: those of an MLP with as many weights."""
        alike = replace(shape, ffn=self.weights(shape) // (2 * shape.hidden), gated=False)
        return DenseMLP().footprint(alike, replace(usage, trained=frozenset({"linear_fc1", "linear_fc2"})))

    def split(self, name: str) -> Split:
        """`name` is a tensor's within the slot. By default, Megatron's linear layers are sharded."""
        is_added_after_sum = name in ("linear_proj.bias", "linear_fc2.bias")
        return "tensor" if name.startswith("linear_") and not is_added_after_sum else None

    def can_shard(self, shape: StackShape, ranks: int) -> bool: ...


@dataclass(frozen=True)
class Attention(Sublayer):
    shares_prefixes = True

    def spec(self, shape: StackShape, backend: Backend) -> Any:
        return backend.attention(shape)

    def rules(self, shape: StackShape, key: str, layer: str, names: LayerNames) -> Iterator[Rule]:
        for suffix, columns in _weight_and_bias(shape.hidden, shape.qkv_bias):
            sources = [f"{layer}.{module}.{suffix}" for module in names.qkv]
            rule = qkv(f"{key}.linear_qkv.{suffix}", sources, shape.heads, shape.kv_heads, shape.head_dim, columns)
            yield rename(rule.key, sources[0], rule.shape) if names.grouped_qkv else rule
        all_heads = shape.heads * shape.head_dim
        if shape.qk_norm:
            width = all_heads if shape.qk_norm == "channels" else shape.head_dim
            for norm, module in zip(("q_layernorm", "k_layernorm"), names.qk_norms, strict=True):
                yield rename(f"{key}.{norm}.weight", f"{layer}.{module}.weight", (width,))
        output = f"{layer}.{names.attention_output}"
        yield from linear_rules(f"{key}.linear_proj", output, (shape.hidden, all_heads), shape.attention_output_bias)

    def weights(self, shape: StackShape) -> int:
        return 2 * (shape.heads + shape.kv_heads) * shape.head_dim * shape.hidden

    def pair_flops(self, shape: StackShape) -> int:
        return 4 * shape.heads * shape.head_dim

    def footprint(self, shape: StackShape, usage: Usage) -> Footprint:
        output = usage.row_linear("linear_proj", shape.heads * shape.head_dim, shape.hidden)
        return chain(self._up_to_heads(shape, usage, usage.keeps_input("linear_proj")), output)

    def _up_to_heads(self, shape: StackShape, usage: Usage, is_output_kept: bool, gates: int = 0) -> Footprint:
        """`gates` are further heads that are projected along with the queries."""
        heads, groups = shape.heads / usage.shards, max(1, shape.kv_heads / usage.shards)
        query, key = usage.size(heads * shape.head_dim), usage.size(groups * shape.head_dim)
        width = (shape.heads + gates + 2 * shape.kv_heads) * shape.head_dim
        fused = usage.size(width / usage.shards if shape.kv_heads >= usage.shards else width)  # or ranks gather it
        # All are views of the fused tensor, and so keep the whole, but for queries that Megatron must reshape.
        sources, norms = fused + query * (1 < groups < heads), []
        if shape.qk_norm:
            sizes = ("q_layernorm", heads), ("k_layernorm", groups)
            norms = [stack_norm(shape, usage, name, count * shape.head_dim, count) for name, count in sizes]
        if shape.qk_norm == "head" and not usage.widened(1):
            unused = sources - query - key
        else:
            unused = 0 if usage.rotates else query + key if shape.qk_norm else sources - fused
        unused *= usage.has_backward
        attention = usage.attention(heads, groups, shape.head_dim, is_output_kept)
        # The sources are let go once the queries and keys have been turned.
        turning = Footprint(forward=usage.rotates * (sources + query + 2 * key))
        projection = usage.column_linear("linear_qkv", shape.hidden, width)
        return chain(projection, turning, keeping(unused), *norms, attention)

    def can_shard(self, shape: StackShape, ranks: int) -> bool:
        # With more ranks than key-value heads, Megatron lets several ranks share one.
        groups_fit = shape.kv_heads % ranks == 0 or ranks % shape.kv_heads == 0
        qkv_rows = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        return groups_fit and shape.heads % ranks == 0 and qkv_rows % ranks == 0


@dataclass(frozen=True)
class DenseMLP(Sublayer):
    def spec(self, shape: StackShape, backend: Backend) -> Any:
        return backend.mlp()

    def rules(self, shape: StackShape, key: str, layer: str, names: LayerNames) -> Iterator[Rule]:
        ffn, padded = shape.ffn, shape.padded_ffn
        for suffix, columns in _weight_and_bias(shape.hidden, shape.bias):
            sources = [f"{layer}.{module}.{suffix}" for module in names.mlp_input]
            target = f"{key}.linear_fc1.{suffix}"
            if not shape.gated:
                yield rename(target, sources[0], (ffn, *columns), (padded, *columns))
            elif len(sources) == 2:
                yield gated(target, sources[0], sources[1], (ffn, *columns), padded)
            else:
                halves = (Rows(sources[0], 0, 0, ffn), Rows(sources[0], ffn, padded, ffn))
                yield Rule(target, (2 * padded, *columns), {sources[0]: (2 * ffn, *columns)}, halves)
        output = f"{layer}.{names.mlp_output}"
        yield from linear_rules(f"{key}.linear_fc2", output, (shape.hidden, ffn), shape.bias, padded)

    def weights(self, shape: StackShape) -> int:
        return (3 if shape.gated else 2) * shape.ffn * shape.hidden

    def pair_flops(self, shape: StackShape) -> int:
        return 0

    def footprint(self, shape: StackShape, usage: Usage) -> Footprint:
        inner = usage.size(shape.padded_ffn / usage.shards)
        first = usage.column_linear("linear_fc1", shape.hidden, (1 + shape.gated) * shape.padded_ffn)
        if shape.gated and shape.activation == "silu":
            return chain(first, usage.gated_linear("linear_fc2", shape.padded_ffn, shape.hidden))
        if shape.gated:  # Megatron keeps the gate's activation, and a shifted copy of the other half
            activation = usage.step(2 * inner, inner, kept=4 * inner, forward=2 * inner, backward=inner)
        else:
            activation = usage.step(inner, inner, kept=inner, forward=inner * (shape.activation == "quick_gelu"))
        return chain(first, activation, usage.row_linear("linear_fc2", shape.padded_ffn, shape.hidden))

    def can_shard(self, shape: StackShape, ranks: int) -> bool:
        return shape.ffn % ranks == 0


@dataclass(frozen=True)
class Experts(Sublayer):
    """Gated MLPs without biases, of which a router picks a few for each token. Tensor parallelism leaves them whole.

    The rules are for the tensors of a loaded model, whatever the layout of the files: one row for each expert.
    """

    count: int
    per_token: int
    ffn: int  #: the width of one
    normalised: bool  #: whether the chosen experts' probabilities are scaled to add up to 1

    def spec(self, shape: StackShape, backend: Backend) -> Any:
        return backend.experts(shape, self)

    def rules(self, shape: StackShape, key: str, layer: str, names: LayerNames) -> Iterator[Rule]:
        yield rename(f"{key}.router.weight", f"{layer}.{names.router}.weight", (self.count, shape.hidden))
        experts = f"{layer}.{names.experts}"
        yield rename(f"{key}.experts.weight1", f"{experts}.gate_up_proj", (self.count, 2 * self.ffn, shape.hidden))
        yield rename(f"{key}.experts.weight2", f"{experts}.down_proj", (self.count, shape.hidden, self.ffn))

    def weights(self, shape: StackShape) -> int:
        return (self.count + 3 * self.per_token * self.ffn) * shape.hidden

    def pair_flops(self, shape: StackShape) -> int:
        return 0

    def footprint(self, shape: StackShape, usage: Usage) -> Footprint:
        own = usage.own
        # The router keeps its input, and the dispatcher an index of 64 bits for each expert and four for each choice.
        tokens, indices = own.size(shape.hidden), own.fp32(2 * self.count + 8 * self.per_token)
        routing = own.step(tokens, 0, tokens + indices, backward=2 * own.fp32(shape.hidden))
        chosen = replace(own, rows=own.rows * self.per_token * usage.expert_load, shards=1, dropout=False)
        wide, inner = chosen.size(shape.hidden), chosen.size(self.ffn)

        def multiplying(weight: str, inputs: int, outputs: int) -> Footprint:
            """The weights' gradient is whole for a moment, before it is added to the buffer."""
            gradient = self.count / usage.expert * inputs * outputs * usage.value_bytes * (weight in usage.trained)
            rank, size = usage.rank_of(weight), chosen.size(outputs)
            kept = chosen.size(inputs * chosen.keeps_input(weight) + rank)
            return chosen.step(chosen.size(inputs), size, kept, 2 * size * bool(rank), gradient + size * bool(rank))

        experts = chain(
            multiplying("experts.weight1", shape.hidden, 2 * self.ffn),
            chosen.step(2 * inner, inner, kept=2 * inner, backward=inner * (not usage.on_gpu)),
            chosen.step(inner, inner, kept=inner, backward=inner),  # times the router's factor
            multiplying("experts.weight2", self.ffn, shape.hidden),
            chosen.step(wide, wide),  # back into the ranks' order
        )
        # The tokens as they came from the ranks, and sorted by expert, stay until the experts are done.
        is_sorted_kept = usage.has_backward and chosen.keeps_input("experts.weight1")
        return chain(routing, experts.beside(forward=wide * (2 - is_sorted_kept)))

    def split(self, name: str) -> Split:
        return "expert" if name.startswith("experts.") else None

    def can_shard(self, shape: StackShape, ranks: int) -> bool:
        return True


@dataclass(frozen=True)
class LayerKind:
    attention: Sublayer = Attention()
    mlp: Sublayer = DenseMLP()

    @property
    def sublayers(self) -> tuple[Sublayer, Sublayer]:
        return self.attention, self.mlp


def stack_norm(shape: StackShape, usage: Usage, module: str, width: float, heads: float = 1) -> Footprint:
    return usage.norm(module, width, shape.norm, heads, shape.zero_centred)


def _weight_and_bias(inputs: int, bias: bool) -> list[tuple[str, tuple[int, ...]]]:
    return [("weight", (inputs,)), ("bias", ())] if bias else [("weight", (inputs,))]
