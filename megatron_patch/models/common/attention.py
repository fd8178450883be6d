"""Attention over a flat run of tokens that holds several samples, frames or windows."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.jit import jit_fuser
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn


class Segments:
    """Consecutive spans of tokens that attend only within themselves."""

    def __init__(self, lengths: list[int], device: torch.device, order: Tensor | None = None) -> None:
        """`order` lists the tokens as the spans hold them, where they are not stored that way."""
        self.lengths = lengths
        self.longest = max(lengths)
        self.runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
        self.offsets = to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)
        self.order = None if order is None else to_device(order, device)
        self.inverse = None if order is None else to_device(order.argsort(), device)


class Rotary:
    def __init__(self, angles: Tensor, dtype: torch.dtype, magnitude: float = 1.0) -> None:
        """`angles` is [tokens, half of the channels that turn]. The rotation is computed in `dtype`."""
        cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
        self.cos = torch.cat([cos, cos], dim=-1).to(dtype)[:, None]
        self.signed_sin = torch.cat([-sin, sin], dim=-1).to(dtype)[:, None]

    def __call__(self, heads: Tensor) -> Tensor:
        if (width := self.cos.shape[-1]) == heads.shape[-1]:
            return _rotate(heads, self.cos, self.signed_sin)
        return torch.cat([_rotate(heads[..., :width], self.cos, self.signed_sin), heads[..., width:]], dim=-1)


@jit_fuser
def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    swapped_halves = heads.roll(heads.shape[-1] // 2, dims=-1)
    return torch.addcmul(heads * cos, swapped_halves, signed_sin).to(heads.dtype)


@dataclass(kw_only=True)
class AttentionPlan(PackedSeqParams):
    """Rides through Megatron's layers as their `packed_seq_params`.

    It leaves `qkv_format` unset and brings its own rotary table: Megatron's packed path guesses the table's layout
    from the longest sequence, and is silently wrong when it guesses badly.
    """

    rotary: Rotary | None = None
    segments: Segments
    causal: bool
    by_layer: dict[int, Segments] = field(default_factory=dict)  #: layers, from 0, with segments of their own
    context_group: Any = None  #: set when the tokens are this rank's share under context parallelism
    rows: int = 0  #: of a decoder's hidden states on this rank; further rows are features for later layers


class CoreAttention(torch.nn.Module):
    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self.layer = layer_number - 1

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **passed: Any) -> Tensor:
        """[tokens, 1, heads, head_dim] each -> [tokens, 1, heads * head_dim]"""
        plan: AttentionPlan = passed["packed_seq_params"]
        segments = plan.by_layer.get(self.layer, plan.segments)
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        if plan.rotary is not None:
            query, key = plan.rotary(query), plan.rotary(key)
        if plan.context_group is None:
            output = attend(query, key, value, segments, plan.causal)
        else:
            output = _attend_across_ranks(query, key, value, segments, plan.context_group)
        return output.reshape(len(output), 1, -1)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Pinned on its way, since a copy from pageable memory would wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """[tokens, heads, head_dim] each; key and value may have fewer heads."""
    if segments.order is not None:
        query, key, value = (tensor.index_select(0, segments.order) for tensor in (query, key, value))
    flash_can_run = query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0
    output = (attend_fused if flash_can_run else attend_batched)(query, key, value, segments, causal)
    return output if segments.inverse is None else output.index_select(0, segments.inverse)


def attend_fused(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """One variable-length call, which torch gives to FlashAttention or cuDNN."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:  # not every supported torch takes grouped heads here
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    offsets, longest = segments.offsets, segments.longest
    window = (-1, 0) if causal else (-1, -1)
    output = varlen_attn(query, key, value.contiguous(), offsets, offsets, longest, longest, window_size=window)
    assert isinstance(output, Tensor)
    return output


def attend_batched(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """One call for all the segments of each length."""
    sizes = [length * count for length, count in segments.runs]
    pieces = [tensor.split(sizes) if len(sizes) > 1 else (tensor,) for tensor in (query, key, value)]
    runs_by_length = defaultdict(list)
    for run, (length, _) in enumerate(segments.runs):
        runs_by_length[length].append(run)
    outputs: dict[int, Tensor] = {}
    for length, runs in runs_by_length.items():
        q, k, v = (_join([piece[run] for run in runs]).unflatten(0, (-1, length)).transpose(1, 2) for piece in pieces)
        output = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        outputs.update(zip(runs, output.transpose(1, 2).flatten(0, 1).split([sizes[r] for r in runs]), strict=True))
    return _join([outputs[run] for run in range(len(sizes))])


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def context_chunks(rank: int, ranks: int) -> tuple[int, int]:
    """Of each sample's 2 * ranks chunks, a rank holds an early and a late one, which evens out causal attention."""
    return rank, 2 * ranks - 1 - rank


def _attend_across_ranks(query: Tensor, key: Tensor, value: Tensor, segments: Segments, group: Any) -> Tensor:
    """This rank's queries against everyone's keys. `segments` has the whole samples, and orders the gathered keys."""
    assert segments.order is not None
    gathered = gather_from_sequence_parallel_region(torch.stack([key, value], dim=1), group=group)
    samples = gathered.index_select(0, segments.order).split(segments.lengths)
    chunk_sizes = [length // (2 * group.size()) for length in segments.lengths]
    queries = iter(query.split([size for size in chunk_sizes for _ in range(2)]))
    outputs = []
    for sample, size in zip(samples, chunk_sizes, strict=True):
        for chunk in context_chunks(group.rank(), group.size()):
            seen = sample[: (chunk + 1) * size].repeat_interleave(query.shape[1] // key.shape[1], dim=2)
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in (next(queries), *seen.unbind(1)))
            output = F.scaled_dot_product_attention(q, k, v, attn_mask=causal_lower_right(size, len(seen)))
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
