"""The work between matrix multiplies, in few passes over memory: by Triton on a GPU, and by torch elsewhere.

None of it goes through `torch.compile`, whose calls cost the host more than these kernels cost the GPU, and which
stops compiling a function after eight shapes.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_GATE_COLUMNS = 1024


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def swiglu(inner: Tensor) -> Tensor:
    """Contiguous [rows, gate and up] -> silu(gate) * up"""
    rows, width = len(inner), inner.shape[1] // 2
    if not uses_triton(inner):
        return F.silu(inner[:, :width]).mul_(inner[:, width:])
    output = inner.new_empty(rows, width)
    _swiglu[rows, triton.cdiv(width, _GATE_COLUMNS)](inner, output, width, _GATE_COLUMNS)
    return output


def swiglu_backward(inner: Tensor, upstream: Tensor, redo: bool) -> Tensor:
    """The gradient of `inner`. With `redo`, it overwrites `upstream` with the forward pass's output."""
    rows, width = upstream.shape
    gradient = torch.empty_like(inner)
    if uses_triton(inner):
        _swiglu_backward[rows, triton.cdiv(width, _GATE_COLUMNS)](inner, upstream, gradient, redo, width, _GATE_COLUMNS)
        return gradient
    (gate, up), (of_gate, of_up) = inner.chunk(2, dim=1), gradient.chunk(2, dim=1)
    opened = F.silu(gate)
    torch.mul(upstream, opened, out=of_up)
    torch.ops.aten.silu_backward.grad_input(torch.mul(upstream, up, out=of_gate), gate, grad_input=of_gate)
    if redo:
        torch.mul(opened, up, out=upstream)
    return gradient


def tanh_gelu(inner: Tensor) -> Tensor:
    """Without a gradient, a CPU takes it as x * sigmoid(...), since its tanh is slow."""
    if inner.requires_grad or inner.dtype != torch.float32 or inner.device.type != "cpu":
        return F.gelu(inner, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    return torch.addcmul(torch.tensor(slope), inner, inner, value=0.044715 * slope).mul_(inner).sigmoid_().mul_(inner)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """Turns channel i with channel i + half in [tokens, heads, channels], by angles of [tokens, half] times `sign`."""
    half, channels = cos.shape[1], query.shape[2]
    pairs = [(heads, heads.new_empty(heads.shape)) for heads in (query, key)]
    if uses_triton(query):
        assert query.stride(2) == key.stride(2) == 1
        counts = query.shape[1], key.shape[1], half
        blocks = map(triton.next_power_of_2, counts)
        strides = *query.stride()[:2], *key.stride()[:2]
        _rotate[(len(query),)](*pairs[0], *pairs[1], cos, sin, *strides, sign, channels, *counts, *blocks)
    else:
        cos, sin = cos[:, None], sin[:, None]
        for heads, turned in pairs:
            first, second = heads[..., :half], heads[..., half : 2 * half]
            torch.addcmul(first * cos, second, sin, value=-sign, out=turned[..., :half])
            torch.addcmul(second * cos, first, sin, value=sign, out=turned[..., half : 2 * half])
    if 2 * half < channels:
        for heads, turned in pairs:
            turned[..., 2 * half :] = heads[..., 2 * half :]
    return pairs[0][1], pairs[1][1]


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` is fp32. The product is not rounded to its factors' type first."""
    if left.dtype != total.dtype and total.is_cuda:
        torch.addmm(total, left, right, total.dtype, out=total)
    else:
        total.addmm_(left.float(), right.float())


@triton.jit
def _swiglu(inner: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, both = columns < WIDTH, 2 * row * WIDTH + columns
    gate = tl.load(inner + both, real).to(tl.float32)
    up = tl.load(inner + both + WIDTH, real).to(tl.float32)
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, real)


@triton.jit
def _swiglu_backward(
    inner: tl.tensor,
    upstream: tl.tensor,
    gradient: tl.tensor,
    REDO: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, both = columns < WIDTH, 2 * row * WIDTH + columns
    gate = tl.load(inner + both, real).to(tl.float32)
    up = tl.load(inner + both + WIDTH, real).to(tl.float32)
    above = tl.load(upstream + row * WIDTH + columns, real).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    tl.store(gradient + both, above * up * sigmoid * (1 + gate * (1 - sigmoid)), real)
    tl.store(gradient + both + WIDTH, above * gate * sigmoid, real)
    if REDO:
        tl.store(upstream + row * WIDTH + columns, gate * sigmoid * up, real)


@triton.jit
def _rotate(
    query: tl.tensor,
    turned_query: tl.tensor,
    key: tl.tensor,
    turned_key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    SIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HALF: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, HALF_BLOCK)[None, :]
    turning = channels < HALF
    cosine = tl.load(cos + token * HALF + channels, turning)
    sine = tl.load(sin + token * HALF + channels, turning) * SIGN

    heads = tl.arange(0, QUERY_BLOCK)[:, None]
    source = query + token * query_token_stride + heads * query_head_stride + channels
    target = turned_query + (token * QUERIES + heads) * CHANNELS + channels
    _turn(source, target, turning & (heads < QUERIES), cosine, sine, HALF)

    heads = tl.arange(0, KEY_BLOCK)[:, None]
    source = key + token * key_token_stride + heads * key_head_stride + channels
    target = turned_key + (token * KEYS + heads) * CHANNELS + channels
    _turn(source, target, turning & (heads < KEYS), cosine, sine, HALF)


@triton.jit
def _turn(
    source: tl.tensor, target: tl.tensor, real: tl.tensor, cosine: tl.tensor, sine: tl.tensor, HALF: tl.constexpr
) -> None:
    first, second = tl.load(source, real).to(tl.float32), tl.load(source + HALF, real).to(tl.float32)
    tl.store(target, first * cosine - second * sine, real)
    tl.store(target + HALF, second * cosine + first * sine, real)
