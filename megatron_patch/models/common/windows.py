"""Rotation and attention in one kernel, for windows so small that a block of threads holds a whole one.

FlashAttention is made for long sequences. On such windows it spends most of its time on padding and on its buffers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_patch.models.common.attention import Segments
from megatron_patch.models.common.rotary import Rotary

LARGEST_WINDOW = 64  #: in tokens
WIDEST_HEAD = 128


class WindowAttention(torch.autograd.Function):
    """Contiguous [tokens, heads, query and key and value, head_dim] -> [tokens, heads, head_dim]. It is not causal."""

    @staticmethod
    def forward(ctx: Any, fused: Tensor, windows: Segments, rotary: Rotary) -> Tensor:
        ctx.windows, ctx.rotary, output = windows, rotary, fused.new_empty(*fused.shape[:2], fused.shape[3])
        ctx.save_for_backward(fused)
        _launch(fused, output, None, windows, rotary)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (fused,) = ctx.saved_tensors
        _launch(fused, upstream.contiguous(), gradient := torch.empty_like(fused), ctx.windows, ctx.rotary)
        return gradient, None, None


def _launch(fused: Tensor, output: Tensor, gradient: Tensor | None, windows: Segments, rotary: Rotary) -> None:
    heads, half = fused.shape[1], fused.shape[3] // 2
    sizes = (2 * half) ** -0.5, heads, half, LARGEST_WINDOW, max(16, triton.next_power_of_2(half))
    _attend[(len(windows.lengths) * heads,)](fused, output, gradient, rotary.cos, rotary.sin, windows.offsets, *sizes)


@triton.jit
def _attend(
    fused: tl.tensor,
    output: tl.tensor,
    gradient: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    offsets: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `gradient` it is the backward pass, and `output` holds the output's gradient.

    A head's two halves, which the rotation mixes, are tiles of their own, numbered 1 and 2.
    """
    window, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    tokens, channels = tl.load(offsets + window).to(tl.int64) + tl.arange(0, TOKENS), tl.arange(0, BLOCK)[None, :]
    inside = tokens < tl.load(offsets + window + 1)
    real, row = inside[:, None] & (channels < HALF), tokens[:, None] * HEADS + head
    at, out_at, angle_at = row * 6 * HALF + channels, row * 2 * HALF + channels, tokens[:, None] * HALF + channels
    dtype = fused.dtype.element_ty

    cosine, sine = tl.load(cos + angle_at, real, 0.0), tl.load(sin + angle_at, real, 0.0)
    query1, query2 = _load_turned(fused + at, real, cosine, sine, HALF)
    key1, key2 = _load_turned(fused + at + 2 * HALF, real, cosine, sine, HALF)
    scores = _dot(query1, tl.trans(key1)) + _dot(query2, tl.trans(key2))
    scores = tl.where(inside[None, :], scores * SCALE, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights /= tl.sum(weights, 1)[:, None]
    value1, value2 = tl.load(fused + at + 4 * HALF, real, 0.0), tl.load(fused + at + 5 * HALF, real, 0.0)
    if gradient is None:
        tl.store(output + out_at, _dot(weights.to(dtype), value1), real)
        tl.store(output + out_at + HALF, _dot(weights.to(dtype), value2), real)
    else:
        above1, above2 = tl.load(output + out_at, real, 0.0), tl.load(output + out_at + HALF, real, 0.0)
        tl.store(gradient + at + 4 * HALF, _dot(tl.trans(weights.to(dtype)), above1), real)
        tl.store(gradient + at + 5 * HALF, _dot(tl.trans(weights.to(dtype)), above2), real)
        of_weights = _dot(above1, tl.trans(value1)) + _dot(above2, tl.trans(value2))
        of_scores = (weights * (of_weights - tl.sum(weights * of_weights, 1)[:, None]) * SCALE).to(dtype)
        # Read again, since there are not enough registers to keep them.
        cosine, sine = tl.load(cos + angle_at, real, 0.0), tl.load(sin + angle_at, real, 0.0)
        _store_unturned(gradient + at, real, _dot(of_scores, key1), _dot(of_scores, key2), cosine, sine, HALF)
        by_key = tl.trans(of_scores)
        _store_unturned(gradient + at + 2 * HALF, real, _dot(by_key, query1), _dot(by_key, query2), cosine, sine, HALF)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee")  # or fp32 would be rounded to TF32


@triton.jit
def _load_turned(source: tl.tensor, real: tl.tensor, cosine: tl.tensor, sine: tl.tensor, HALF: tl.constexpr) -> tuple:
    first, second = tl.load(source, real, 0.0), tl.load(source + HALF, real, 0.0)
    return (first * cosine - second * sine).to(first.dtype), (second * cosine + first * sine).to(first.dtype)


@triton.jit
def _store_unturned(
    target: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    cosine: tl.tensor,
    sine: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    tl.store(target, first * cosine + second * sine, real)
    tl.store(target + HALF, second * cosine - first * sine, real)
