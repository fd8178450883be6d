"""Causal attention under context parallelism: a rank's queries against the keys of all ranks.

The gathered keys and values are not kept. The backward pass gathers them again, so a rank keeps only its own share.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_patch.models.common.attention import (
    Segments,
    attend_densely,
    can_flash,
    flash,
    last_queries_mask,
    to_device,
)


class ContextSplit:
    """Of each sample's 2 * ranks chunks, a rank holds an early and a late one, which evens out causal attention."""

    def __init__(self, lengths: list[int], group: Any, device: torch.device) -> None:
        """`lengths` are those of the whole samples, and divide into the chunks."""
        ranks, self.group = group.size(), group
        samples = [slots.view(2 * ranks, -1) for slots in torch.arange(sum(lengths)).split(lengths)]
        chunks = [[rank, 2 * ranks - 1 - rank] for rank in range(ranks)]
        #: Each rank's tokens, as places among those of the whole samples.
        self.held = [torch.cat([sample[pair].flatten() for sample in samples]) for pair in chunks]
        seen = [sample[: chunk + 1].flatten() for sample in samples for chunk in chunks[group.rank()]]
        self.queries = Segments([sample.shape[1] for sample in samples for _ in range(2)], device)
        self.keys = Segments([len(places) for places in seen], device)
        #: What each of this rank's chunks attends to, as rows of all the ranks' keys end to end.
        self.key_rows = to_device(torch.cat(self.held).argsort()[torch.cat(seen)], device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[this rank's tokens, heads, head_dim] each"""
        return _Attention.apply(query, torch.stack([key, value], dim=1), self)

    def gather(self, own: Tensor) -> Tensor:
        everyone = own.new_empty(self.group.size() * len(own), *own.shape[1:])
        dist.all_gather_into_tensor(everyone, own, group=self.group)
        return everyone.index_select(0, self.key_rows)

    def scatter(self, gradient: Tensor) -> Tensor:
        """The backward pass of `gather`."""
        own = gradient.new_empty(len(self.held[0]), *gradient.shape[1:], dtype=torch.float32)
        everyone = own.new_zeros(self.group.size() * len(own), *own.shape[1:])
        dist.reduce_scatter_tensor(own, everyone.index_add_(0, self.key_rows, gradient.float()), group=self.group)
        return own.to(gradient.dtype)


class _Attention(torch.autograd.Function):
    """`own` and `seen` are [tokens, key and value, heads, head_dim]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, own: Tensor, split: ContextSplit) -> Tensor:
        ctx.split, seen = split, split.gather(own)
        if can_flash(query):
            results = flash(query, seen[:, 0], seen[:, 1], split.queries, split.keys, causal=True)
            ctx.save_for_backward(query, own, *results)
            return results[0]
        ctx.save_for_backward(query, own)
        chunks = zip(query.split(split.queries.lengths), seen.split(split.keys.lengths), strict=True)
        return torch.cat([_attend_chunk(*chunk) for chunk in chunks])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (query, own, *results), split = ctx.saved_tensors, ctx.split
        seen, queries, keys = split.gather(own), split.queries, split.keys
        if results:
            sizes = queries.offsets, keys.offsets, queries.longest, keys.longest
            of_query, *of_seen = torch.ops.aten._flash_attention_backward(
                upstream.contiguous(), query, *seen.unbind(1), *results[:2], *sizes, 0.0, True, *results[2:]
            )
            return of_query, split.scatter(torch.stack(of_seen, dim=1)), None
        chunks = zip(
            query.split(queries.lengths), seen.split(keys.lengths), upstream.split(queries.lengths), strict=True
        )
        gradients = [torch.autograd.functional.vjp(_attend_chunk, (q, kv), above)[1] for q, kv, above in chunks]
        of_query, of_all = map(torch.cat, zip(*gradients, strict=True))
        return of_query, split.scatter(of_all), None


def _attend_chunk(query: Tensor, seen: Tensor) -> Tensor:
    """Where FlashAttention cannot run. The backward pass then computes this again."""
    mask = last_queries_mask(len(query), len(seen), query.dtype, query.device)
    return attend_densely(query[None], seen[None, :, 0], seen[None, :, 1], mask=mask)[0]
