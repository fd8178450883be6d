"""The kinds of layer that a stack is made of, each with its Megatron spec, its mapping rules and its costs.

Nothing here imports Megatron, so that a model can be planned and mapped without it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from megatron_patch.checkpoint.mapping import Rows, Rule, gated, qkv, rename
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

    def saved_values(self, shape: StackShape, adapter_copies: float) -> float:
        """The activations that each token keeps for the backward pass, over all tensor-parallel ranks, without its
        input. Adapters keep a linear layer's input `adapter_copies` times."""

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

    def saved_values(self, shape: StackShape, adapter_copies: float) -> float:
        fused, output = shape.heads + 2 * shape.kv_heads, shape.heads * max(1, adapter_copies)
        before_norms = fused + shape.heads if shape.qk_norm else 0
        return (fused + before_norms + output) * shape.head_dim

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

    def saved_values(self, shape: StackShape, adapter_copies: float) -> float:
        if shape.gated and shape.activation == "silu":  # its output is not kept, unless an adapter needs it
            return (2 + adapter_copies) * shape.padded_ffn
        return ((3 if shape.gated else 1) + max(1, adapter_copies)) * shape.padded_ffn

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

    def saved_values(self, shape: StackShape, adapter_copies: float) -> float:
        """Each choice keeps a copy of the token, gate and up, and their product twice. The dispatcher keeps an index
        of 64 bits for each expert."""
        return self.per_token * (shape.hidden + 4 * self.ffn) + 5 * self.count

    def can_shard(self, shape: StackShape, ranks: int) -> bool:
        return True


@dataclass(frozen=True)
class LayerKind:
    attention: Sublayer = Attention()
    mlp: Sublayer = DenseMLP()

    @property
    def sublayers(self) -> tuple[Sublayer, Sublayer]:
        return self.attention, self.mlp


def _weight_and_bias(inputs: int, bias: bool) -> list[tuple[str, tuple[int, ...]]]:
    return [("weight", (inputs,)), ("bias", ())] if bias else [("weight", (inputs,))]
