"""Attention over a flat run of tokens that holds several samples, frames or windows.

No path copies a key or a value for each of the query heads that share it.
"""

import functools
import importlib.util
import itertools
import logging
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention

from megatron_patch.models.common.labels import whole_samples

logger = logging.getLogger(__name__)

#: By the major number of a GPU's compute capability: torch's name for a faster kernel, and the package that has it.
_NEWER_FLASH = {9: ("FA3", "flash_attn_interface"), 10: ("FA4", "flash_attn.cute")}


class Segments:
    """Consecutive spans of tokens that attend only within themselves."""

    def __init__(self, lengths: list[int], device: torch.device, prefixes: Sequence[int] = ()) -> None:
        """With `prefixes`, each causal span also sees that many of the first tokens of the span before it."""
        self.lengths = lengths
        self.prefixed = _Prefixed(lengths, prefixes, device) if any(prefixes) else None
        self.longest = max(lengths)
        self.runs = [(length, len(list(same))) for length, same in itertools.groupby(lengths)]
        self.offsets = to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)


class _Prefixed:
    """The keys of spans that go on from the start of another. Each span's queries are the last of its keys."""

    def __init__(self, lengths: list[int], prefixes: Sequence[int], device: torch.device) -> None:
        seen = whole_samples(lengths, prefixes)
        self._keys, self._rows = Segments(list(map(len, seen)), device), to_device(torch.cat(seen), device)
        self._mask = functools.cache(last_queries_mask)  # one for all the layers to keep

    def attend(self, query: Tensor, key: Tensor, value: Tensor, queries: Segments) -> Tensor:
        key, value = key.index_select(0, self._rows), value.index_select(0, self._rows)
        if can_flash(query):
            return flash(query, key, value, queries, self._keys, causal=True)[0]
        outputs, lengths = [], self._keys.lengths
        for q, k, v in zip(query.split(queries.lengths), key.split(lengths), value.split(lengths), strict=True):
            mask = self._mask(len(q), len(k), q.dtype, q.device) if len(q) < len(k) else None
            outputs.append(attend_densely(q[None], k[None], v[None], causal=mask is None, mask=mask)[0])
        return torch.cat(outputs)


def last_queries_mask(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For causal queries that are the last of their keys."""
    return torch.full((queries, keys), -torch.inf, dtype=dtype, device=device).triu_(keys - queries + 1)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Pinned on its way, since a copy from pageable memory would wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """[tokens, heads, head_dim] each; key and value may have fewer heads."""
    if segments.prefixed:
        return segments.prefixed.attend(query, key, value, segments)
    if can_flash(query):
        return flash(query, key, value, segments, segments, causal)[0]
    return attend_batched(query, key, value, segments, causal)


def can_flash(query: Tensor) -> bool:
    return query.is_cuda and query.dtype == torch.bfloat16 and query.shape[-1] % 8 == 0


def flash(query: Tensor, key: Tensor, value: Tensor, queries: Segments, keys: Segments, causal: bool) -> list[Tensor]:
    """The output, and then what `_flash_attention_backward` needs. Causal queries are the last of their keys.

    Not `varlen_attn`, which takes no grouped heads before torch 2.12, and from 2.14 on has cuDNN build and keep a plan
    for each new set of lengths.
    """
    sizes = queries.offsets, keys.offsets, queries.longest, keys.longest
    return torch.ops.aten._flash_attention_forward.default(query, key, value, *sizes, 0.0, causal, False)[:4]


@functools.cache
def choose_flash(device: torch.device, head_dim: int) -> str:
    """Puts the newest FlashAttention that is installed behind `flash`, if it agrees with torch's. Returns its name.

    `head_dim` is the decoder's, since not every release takes every size.
    """
    name, module = _NEWER_FLASH.get(torch.cuda.get_device_capability(device)[0], ("", ""))
    if name and importlib.util.find_spec(module.partition(".")[0]):
        expected = _flash_samples(device, head_dim)
        try:
            if not importlib.util.find_spec(module):  # this imports the package above it
                return "FlashAttention-2"
            attention.activate_flash_attention_impl(name)
            torch.testing.assert_close(_flash_samples(device, head_dim), expected, atol=0.1, rtol=0.05)
            return f"FlashAttention-{name[-1]}"
        except Exception as error:  # of a package that was built for another torch, it may be any
            logger.warning("%s is installed but is not used, since it fails a test: %s", module, error)
            if attention.current_flash_attention_impl():
                attention.restore_flash_attention_impl()
    return "FlashAttention-2"


@torch.enable_grad()
def _flash_samples(device: torch.device, head_dim: int) -> list[Tensor]:
    """Outputs and gradients, with grouped heads and with fewer queries than keys."""
    generator, results = torch.Generator(device).manual_seed(0), []
    queries, keys = Segments([100, 30], device), Segments([200, 30], device)
    for causal, channels in ((True, head_dim), (False, 80), (False, 72)):
        shapes = [(130, 4, channels), (230, 2, channels), (230, 2, channels)]
        query, key, value = inputs = [
            torch.randn(shape, generator=generator, device=device).bfloat16().requires_grad_() for shape in shapes
        ]
        output = flash(query, key, value, queries, keys, causal)[0]
        results += [output, *torch.autograd.grad(output, inputs, query)]
    return results


def attend_batched(query: Tensor, key: Tensor, value: Tensor, segments: Segments, causal: bool) -> Tensor:
    """One call for all the segments of each length."""
    sizes = [length * count for length, count in segments.runs]
    pieces = [tensor.split(sizes) if len(sizes) > 1 else (tensor,) for tensor in (query, key, value)]
    runs_by_length = defaultdict(list)
    for run, (length, _) in enumerate(segments.runs):
        runs_by_length[length].append(run)
    outputs: dict[int, Tensor] = {}
    for length, runs in runs_by_length.items():
        q, k, v = (_join([piece[run] for run in runs]).unflatten(0, (-1, length)) for piece in pieces)
        output = attend_densely(q, k, v, causal=causal).flatten(0, 1)
        outputs.update(zip(runs, output.split([sizes[r] for r in runs]) if runs[1:] else [output], strict=True))
    return _join([outputs[run] for run in range(len(sizes))])


def attend_densely(
    query: Tensor, key: Tensor, value: Tensor, causal: bool = False, mask: Tensor | None = None
) -> Tensor:
    """[batch, tokens, heads, head_dim] each"""
    batch, groups = len(key), key.shape[2]
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if query.is_cuda and groups < query.shape[1]:
        # A GPU's fp32 kernel takes no grouped heads, but does take a head that is repeated with a stride of 0.
        query = query.unflatten(1, (groups, -1)).flatten(0, 1)
        key, value = (each.flatten(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for each in (key, value))
    is_grouped = key.shape[1] < query.shape[1]
    output = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=is_grouped)
    return output.reshape(batch, -1, *output.shape[2:]).transpose(1, 2)


def _join(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
