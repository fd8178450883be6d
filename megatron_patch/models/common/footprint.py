"""The bytes that a piece of a model takes for one micro-batch on one rank, and those of the pieces that layers share.

Each term names a tensor that the code, or autograd on its behalf, holds. None is fitted to a measurement.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

#: How ranks divide a tensor: by its rows or columns, by its experts, or not at all.
Split = Literal["tensor", "expert"] | None


class Footprint(NamedTuple):
    kept: float = 0  #: from the forward pass for the backward pass
    forward: float = 0  #: the most at any moment of that pass, with what is kept
    backward: float = 0

    @property
    def peak(self) -> float:
        return max(self.forward, self.backward)

    def beside(self, forward: float = 0, backward: float = 0) -> "Footprint":
        """While its caller holds something else."""
        return Footprint(self.kept, self.forward + forward, self.backward + backward)


def chain(*steps: Footprint) -> Footprint:
    """One after another. The backward pass frees what a step has kept as soon as it is through that step."""
    kept = forward = backward = 0.0
    for step in steps:
        forward, backward = max(forward, kept + step.forward), max(backward, kept + step.backward)
        kept += step.kept
    return Footprint(kept, forward, backward)


def keeping(size: float) -> Footprint:
    return Footprint(size, size, size)


@dataclass(frozen=True, kw_only=True)
class Usage:
    """How a piece is run. Its methods take widths in values, and give bytes."""

    rows: float  #: tokens or patches on this context-parallel rank, before sequence parallelism splits them
    value_bytes: int
    on_gpu: bool
    shards: int = 1  #: tensor-parallel ranks
    sequence: bool = False
    context: int = 1
    expert: int = 1  #: expert-parallel ranks
    expert_load: float = 1  #: the tokens that this rank's experts get, over the mean
    spans: tuple[int, ...] = ()  #: the whole samples, frames or windows that attend within themselves
    prefixed: int = 0  #: tokens that a second sample attends to as well
    rotates: bool = False
    has_backward: bool = True
    #: Modules by their names within the piece, such as "linear_qkv". A tensor that is not a `weight` has its own name.
    trained: frozenset[str] = frozenset()
    adapted: frozenset[tuple[str, int]] = frozenset()  #: with the sum of their adapters' ranks
    dropout: bool = False  #: in adapters

    def within(self, module: str) -> "Usage":
        prefix = f"{module}."
        trained = (name.removeprefix(prefix) for name in self.trained if name.startswith(prefix))
        adapted = ((name.removeprefix(prefix), rank) for name, rank in self.adapted if name.startswith(prefix))
        return replace(self, trained=frozenset(trained), adapted=frozenset(adapted))

    @property
    def own(self) -> "Usage":
        """For work outside the sharded layers, on the rows that sequence parallelism leaves this rank."""
        return replace(self, rows=self.rows / self.shards, shards=1, sequence=False) if self.sequence else self

    def size(self, width: float) -> float:
        return self.rows * width * self.value_bytes

    def fp32(self, width: float) -> float:
        return self.rows * width * 4

    def widened(self, width: float) -> float:
        """The fp32 copy that a CPU makes of bf16 values, for a norm or for a weight's gradient."""
        return 0 if self.on_gpu or self.value_bytes == 4 else self.fp32(width)

    def rank_of(self, module: str) -> int:
        return sum(rank for name, rank in self.adapted if name == module)

    def keeps_input(self, linear: str) -> bool:
        return linear in self.trained or (self.rank_of(linear) > 0 and not self.dropout)

    def step(
        self, inputs: float, outputs: float, kept: float = 0, forward: float = 0, backward: float = 0
    ) -> Footprint:
        """All in bytes. An operation holds its inputs and outputs, and later their gradients. `forward` and `backward`
        are what else it needs for a moment."""
        if not self.has_backward:
            return Footprint(0, inputs + outputs + forward, 0)
        return Footprint(kept, max(kept, inputs) + outputs + forward, kept + inputs + outputs + backward)

    def norm(self, module: str, width: float, kind: str, heads: float = 1, is_centred: bool = False) -> Footprint:
        """Over each of `heads` parts of the width. A centred one applies its weight in a step of its own."""
        size, fp32, widened = self.size(width), self.fp32(width), self.widened(width)
        is_composed = kind == "RMSNorm" and not self.on_gpu  # of plain operations in fp32
        normalised = size if is_centred else fp32 * is_composed  # for the weight's gradient
        statistics = self.fp32(heads * (2 if kind == "LayerNorm" else 1))
        kept = (widened or size) + statistics + normalised * (module in self.trained)
        if is_composed:
            return self.step(size, size, kept, forward=fp32 + widened, backward=2 * fp32)
        return self.step(size, size, kept, forward=2 * widened, backward=2 * widened)

    def attention(self, heads: float, groups: float, channels: int, is_output_kept: bool) -> Footprint:
        """Of this rank's heads and key-value heads. With `is_output_kept`, the next step counts that."""
        query, keys = self.size(heads * channels), self.size(2 * groups * channels)
        output, is_flash = query + self.fp32(heads), self.on_gpu and self.value_bytes == 2  # with the normalisers
        # FlashAttention sums the queries' gradient in fp32, and gives each query head a key's and a value's.
        summing = 2 * query * (1 + (groups < heads)) * is_flash
        if self.context > 1:
            seen = keys * (self.context + 0.5)  # by this rank's two chunks of each sample
            scattered = (seen * (self.value_bytes < 4) + keys * (self.context + 1)) * 4 / self.value_bytes
            mask = 0 if is_flash else max(self.spans) ** 2 / (2 * self.context) * self.value_bytes
            gathering, summing = 2 * seen + mask, (summing or query) + 3 * seen + max(scattered, mask)
            kept = (output - query * is_output_kept) * is_flash
        elif is_flash or len(set(self.spans)) == 1:
            gathering, kept = 0, output - query * is_output_kept
        else:  # one call for each length, whose outputs are then joined
            gathering, kept = query, output + (query + keys) * _share_copied(self.spans) * (not self.prefixed)
        kept += query + keys * (1 + self.prefixed / max(self.rows, 1))
        if not self.has_backward:
            return Footprint(0, 2 * query + keys + gathering, 0)
        return Footprint(kept, kept + query + gathering, kept + 2 * query + keys + summing + query * is_output_kept)

    def gated_linear(self, module: str, inputs: int, outputs: int) -> Footprint:
        """SwiGLU, and the row-parallel layer after it. Their product is not kept, unless an adapter needs it."""
        inner, linear = self.size(inputs / self.shards), self.row_linear(module, inputs, outputs)
        gating = self.step(2 * inner, inner, kept=2 * inner, backward=inner * (not self.on_gpu))
        if self.rank_of(module) or not self.has_backward:
            return chain(gating, linear.beside(forward=2 * inner * (not self.has_backward)))
        backward = max(gating.backward, 4 * inner + linear.backward - linear.kept)
        return Footprint(2 * inner, 2 * inner + linear.forward, backward)

    def column_linear(self, module: str, inputs: int, outputs: int) -> Footprint:
        """Its outputs are sharded. Under sequence parallelism it keeps only its own rows, and gathers them again."""
        share, gathered = outputs / self.shards, self.size(inputs) if self.sequence else 0
        trains = module in self.trained
        # Megatron's layer returns an empty tensor in place of the gradient that it has added to the buffer.
        stand_in = inputs * share * self.value_bytes if trains and self.shards > 1 else 0
        linear = self._linear(module, self.own.size(inputs), inputs, share)
        return linear.beside(0 if trains else gathered, self.has_backward * (gathered + stand_in))

    def row_linear(self, module: str, inputs: int, outputs: int) -> Footprint:
        """Its inputs are sharded. The gradient of its output is the caller's to count."""
        share = inputs / self.shards
        linear = self._linear(module, self.size(share), share, outputs)
        if self.sequence:
            return linear.beside(forward=self.own.size(outputs))
        return linear.beside(backward=self.has_backward * -self.size(outputs))

    def _linear(self, module: str, input_bytes: float, inputs: float, outputs: float) -> Footprint:
        kept, output_bytes = input_bytes * self.keeps_input(module), self.size(outputs)
        widened = self.widened(inputs + outputs) if module in self.trained else 0
        if not (rank := self.rank_of(module)):
            return self.step(input_bytes, output_bytes, kept, backward=widened)
        kept += self.size(rank) + rank * outputs * self.value_bytes  # the narrow values, and the joined B factors
        if self.dropout:  # the dropped copy, and a mask, which on a GPU has one byte for each value
            kept += input_bytes + (input_bytes / self.value_bytes if self.on_gpu else input_bytes)
        return self.step(input_bytes, output_bytes, kept, forward=output_bytes, backward=input_bytes * self.dropout)


def _share_copied(spans: tuple[int, ...]) -> float:
    """Spans of one length that lie apart are copied together. Any other span is a view, which keeps the original."""
    runs = Counter(length for length, _ in itertools.groupby(spans))
    return sum(length for length in spans if runs[length] > 1) / sum(spans) if 1 in runs.values() else 0
