"""Gated DeltaNet's convolution and recurrence over a flat run of tokens. Nothing passes from a sample to the next.

In bf16 a GPU runs flash-linear-attention's kernels. All else runs in torch, and computes in fp32.
"""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patch.models.common.attention import Segments, to_device
from megatron_patch.models.common.hybrid import CHUNK

logger = logging.getLogger(__name__)

#: A log decay below this counts as complete. Its products would be denormal numbers, on which a CPU is very slow.
_FORGOTTEN = -40.0


class TorchKernels:
    def convolve(self, inputs: Tensor, weight: Tensor, segments: Segments) -> Tensor:
        """SiLU of a causal convolution of each channel. [tokens, channels], and [channels, taps]."""
        return F.silu(_Convolution.apply(inputs, weight, segments.lengths))

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, segments: Segments
    ) -> Tensor:
        """The gated delta rule, on queries and keys that it scales to length 1. `decay` is a logarithm.

        [tokens, key heads, channels] twice, [tokens, value heads, channels], and [tokens, value heads] twice.
        """
        chunks, groups = _chunks(segments), key.shape[1]
        query, key = _unit(query.float(), key.shape[2] ** -0.5), _unit(key.float(), 1.0)
        parts = (query, key, value, decay[..., None], beta[..., None])
        output = _delta_rule(chunks.steps, *(chunks.cut(part.float().unflatten(1, (groups, -1))) for part in parts))
        return chunks.join(output).to(value.dtype)


class FlaKernels(TorchKernels):
    def __init__(self) -> None:
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        self._convolve, self._recur = causal_conv1d, chunk_gated_delta_rule

    def convolve(self, inputs: Tensor, weight: Tensor, segments: Segments) -> Tensor:
        return self._convolve(inputs[None], weight, activation="silu", **_bounds(segments))[0].squeeze(0)

    def recur(
        self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, segments: Segments
    ) -> Tensor:
        batch = (part[None] for part in (query, key, value, decay, beta))
        return self._recur(*batch, use_qk_l2norm_in_kernel=True, **_bounds(segments))[0].squeeze(0)


@functools.lru_cache(maxsize=1)  # the kernels keep their plans by these tensors' identity
def _bounds(segments: Segments) -> dict[str, Tensor]:
    """Without the second, the kernels would wait for the GPU to read the first."""
    return {"cu_seqlens": segments.offsets, "cu_seqlens_cpu": torch.tensor([0, *segments.lengths]).cumsum(0)}


@functools.cache
def choose_kernels(device: torch.device, dtype: torch.dtype) -> TorchKernels:
    """flash-linear-attention's, if they agree with torch's. In fp32 they would multiply in TF32."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return TorchKernels()
    expected = trial(TorchKernels(), device)
    try:
        kernels = FlaKernels()
        for actual, wanted in zip(trial(kernels, device), expected, strict=True):
            if not (error := (actual - wanted).norm() / wanted.norm()) < 0.05:
                raise ArithmeticError(f"its results are off by {error:.0%}")
        return kernels
    except Exception as error:  # of a package that does not suit this Triton, it may be any
        logger.warning(
            "The DeltaNet layers fall back to torch, which is much slower and needs more memory, since "
            "flash-linear-attention cannot be used: %s. It comes with: pip install 'megatron-patch[fla]'",
            error,
        )
        return TorchKernels()


@torch.enable_grad()
def trial(kernels: TorchKernels, device: torch.device) -> list[Tensor]:
    """The output and gradients of a small pack in bf16, with grouped heads that have a long memory."""
    generator, segments = torch.Generator(device).manual_seed(0), Segments([70, 2, 133], device)
    mixed, weight, decay, beta, upstream = inputs = [
        torch.randn(shape, generator=generator, device=device).bfloat16().requires_grad_()
        for shape in ((205, 1024), (1024, 4), (205, 4), (205, 4), (205, 4, 128))
    ]
    heads = kernels.convolve(mixed, weight, segments).view(205, 8, 128).split([2, 2, 4], dim=1)
    output = kernels.recur(heads[0], heads[1], heads[2], -0.02 * decay.float().exp(), beta.sigmoid(), segments)
    return [each.detach().float() for each in (output, *torch.autograd.grad(output, inputs[:4], upstream))]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, lengths: list[int]) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.lengths, taps = lengths, weight.T.float().contiguous()
        output = inputs * taps[-1]
        for tap, earlier, later in _reaches(lengths, len(taps)):
            output[later].addcmul_(inputs[earlier], taps[tap])
        return output.to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), upstream = ctx.saved_tensors, upstream.float()
        taps = weight.T.float().contiguous()
        of_inputs, of_taps = upstream * taps[-1], torch.zeros_like(taps)
        of_taps[-1] = (upstream * inputs).sum(dim=0)
        for tap, earlier, later in _reaches(ctx.lengths, len(taps)):
            of_inputs[earlier].addcmul_(upstream[later], taps[tap])
            of_taps[tap] += (upstream[later] * inputs[earlier]).sum(dim=0)
        return of_inputs.to(inputs.dtype), of_taps.T.to(weight.dtype), None


def _reaches(lengths: list[int], taps: int) -> Iterator[tuple[int, slice, slice]]:
    """For each sample and each tap that reaches back: the tap, the rows that it reads, and those that it adds to."""
    start = 0
    for length in lengths:
        for back in range(1, min(taps, length)):
            yield taps - 1 - back, slice(start, start + length - back), slice(start + back, start + length)
        start += length


class _Chunks:
    """Each sample starts a new chunk. The first chunks of all samples come first, then the second ones, and so on.

    Within each such step the longest samples lead, so those that go on are the first of the step before.
    """

    def __init__(self, segments: Segments) -> None:
        lengths = torch.tensor(segments.lengths)
        counts = (lengths + CHUNK - 1) // CHUNK
        steps = (counts > torch.arange(int(counts.max()))[:, None]).sum(dim=1)
        sample = torch.repeat_interleave(lengths)
        position = torch.arange(len(sample)) - (lengths.cumsum(0) - lengths)[sample]
        chunk = (steps.cumsum(0) - steps)[position // CHUNK] + counts.argsort(descending=True).argsort()[sample]
        self.steps: list[int] = steps.tolist()  #: the chunks in each
        self._places = to_device(chunk * CHUNK + position % CHUNK, segments.offsets.device)

    def cut(self, tokens: Tensor) -> Tensor:
        """[tokens, groups, heads of each, channels] -> [chunks, groups, heads of each, CHUNK, channels]"""
        padded = tokens.new_zeros(sum(self.steps) * CHUNK, *tokens.shape[1:]).index_put_((self._places,), tokens)
        return padded.unflatten(0, (-1, CHUNK)).movedim(1, 3).contiguous()

    def join(self, chunks: Tensor) -> Tensor:
        """[chunks, heads, CHUNK, channels] -> [tokens, heads, channels]"""
        return chunks.transpose(1, 2).flatten(0, 1).index_select(0, self._places)


_chunks = functools.lru_cache(maxsize=1)(_Chunks)  # the layers of a micro-batch share them


def _unit(heads: Tensor, length: float) -> Tensor:
    return heads * (length * torch.rsqrt(torch.linalg.vector_norm(heads, dim=-1, keepdim=True).square() + 1e-6))


def _remaining(log_decay: Tensor) -> Tensor:
    return F.threshold(log_decay.float(), _FORGOTTEN, -torch.inf).exp()


def _delta_rule(steps: list[int], query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Takes what `_Chunks.cut` gives. Each token decays the state S, adds k^T beta (v - k S) to it, and reads q S."""
    total = decay.double().cumsum(dim=-2)  # differences of these sums would lose their digits in fp32
    between, since_start = _remaining((total - total.mT).float().tril()), _remaining(total)
    # What a token writes depends on what those before it in the chunk wrote. The decay factors out of that system.
    identity = torch.eye(CHUNK, device=key.device)
    solved = torch.linalg.solve_triangular(beta * (key @ key.mT), identity, upper=False, unitriangular=True)
    by_chunk = (
        value,
        solved * beta.mT * between,
        (query @ key.mT).tril() * between,
        query * since_start,
        key * since_start,
        key * _remaining(total[..., -1:, :] - total),
        since_start[..., -1:, :],
    )
    heads, outputs, state = value.shape[1] * value.shape[2], [], None
    # Split once: the backward pass of an index would fill a whole tensor for each step.
    by_step = zip(*(each.flatten(0, 2).split([count * heads for count in steps]) for each in by_chunk), strict=True)
    for (values, writing, reading, queries, keys, keys_at_end, kept), going_on in zip(
        by_step, [*steps[1:], 0], strict=True
    ):
        if state is None:
            written = writing @ values
            outputs.append(reading @ written)
        else:
            written = writing @ torch.baddbmm(values, keys, state, alpha=-1)
            outputs.append(torch.baddbmm(reading @ written, queries, state))
        if rows := going_on * heads:
            added = keys_at_end[:rows].mT @ written[:rows]
            state = added if state is None else torch.addcmul(added, state[:rows], kept[:rows])
    return torch.cat(outputs).unflatten(0, (-1, heads))
