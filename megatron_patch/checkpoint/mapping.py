"""Mapping kinds. A rule lists which rows of which Hugging Face tensors make a Megatron tensor, so it reads both ways.

Every tensor is seen as rows: a vector's entries, or a matrix's rows, with a convolution's kernel flattened.
Whatever no rule covers in the Megatron tensor is padding, and zero.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

Shape = tuple[int, ...]
Region = tuple[slice, ...]


@dataclass(frozen=True)
class Rows:
    name: str  #: of the Hugging Face tensor
    source: int  #: the first row there
    target: int  #: the first row in the Megatron tensor
    count: int


@dataclass(frozen=True)
class Rule:
    key: str  #: in the Megatron checkpoint
    shape: Shape  #: of the whole Megatron tensor, which is the same in every layout
    sources: dict[str, Shape]
    rows: tuple[Rows, ...]
    transposed: bool = False  #: the files hold each source as [inputs, outputs], the other way round from `sources`
    #: The bounds of a vector's values in a random model. Without them, a bias is all 0 and any other vector all 1.
    drawn_between: tuple[float, float] | None = None

    def overlaps(self, offset: Shape, block: torch.Tensor) -> Iterator[tuple[str, Region, torch.Tensor]]:
        """For `block`, which lies at `offset` in the Megatron tensor: (name, region there, view of the block)."""
        for rows in self.rows:
            first = max(rows.target, offset[0])
            last = min(rows.target + rows.count, offset[0] + len(block))
            if first >= last:
                continue
            shift = rows.source - rows.target
            region, view = (slice(first + shift, last + shift),), block[first - offset[0] : last - offset[0]]
            if block.ndim == 1:
                yield rows.name, region, view
            elif (width := min(block.shape[1], as_rows(self.sources[rows.name])[1] - offset[1])) > 0:
                yield rows.name, (*region, slice(offset[1], offset[1] + width)), view[:, :width]

    def split(self, fused: torch.Tensor) -> dict[str, torch.Tensor]:
        """The whole Megatron tensor as its sources, in the shapes that the files give them."""
        if len(self.rows) == 1 and self.shape == as_rows(self.sources[self.rows[0].name]):
            tensors = {self.rows[0].name: fused}  # spares the embedding a copy
        else:
            tensors = {name: fused.new_empty(as_rows(shape)) for name, shape in self.sources.items()}
            for name, region, view in self.overlaps((0,) * fused.ndim, fused):
                tensors[name][region] = view
        return {n: t.T.contiguous() if self.transposed else t.view(self.sources[n]) for n, t in tensors.items()}


def as_rows(shape: Shape) -> Shape:
    return shape if len(shape) == 1 else (shape[0], math.prod(shape[1:]))


def rename(key: str, name: str, shape: Shape, padded: Shape | None = None) -> Rule:
    return Rule(key, padded or as_rows(shape), {name: shape}, (Rows(name, 0, 0, shape[0]),))


def gated(key: str, gate: str, up: str, shape: Shape, padded_rows: int) -> Rule:
    """Megatron stacks the gate on the up projection; each half is padded by itself."""
    rows = (Rows(gate, 0, 0, shape[0]), Rows(up, 0, padded_rows, shape[0]))
    return Rule(key, (2 * padded_rows, *shape[1:]), {gate: shape, up: shape}, rows)


def qkv(key: str, names: list[str], heads: int, kv_heads: int, head_dim: int, columns: Shape) -> Rule:
    """Megatron keeps each group's queries next to its key and value. `names` is [q, k, v], or one stack of them."""
    sizes = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
    if len(names) == 1:
        sources = {names[0]: (sum(sizes), *columns)}
        starts = [(names[0], sum(sizes[:index])) for index in range(3)]
    else:
        sources = {name: (size, *columns) for name, size in zip(names, sizes, strict=True)}
        starts = [(name, 0) for name in names]
    rows, target = [], 0
    for group in range(kv_heads):
        for (name, start), size in zip(starts, sizes, strict=True):
            count = size // kv_heads
            rows.append(Rows(name, start + group * count, target, count))
            target += count
    return Rule(key, (target, *columns), sources, tuple(rows))
