"""Sampling in which a row's answer depends on its key and the seed, and not on the other rows of its batch."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from megatron_patch.inference.decoding import Decoding


class _Temperature:
    """In fp64 and from the best token down, so that no temperature overflows, or rounds unequal scores together."""

    def __init__(self, temperature: float) -> None:
        self._temperature = min(max(temperature, 1e-100), 1e100)  # beyond these, no chance changes any more

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return (scores.double() - scores.amax(-1, keepdim=True)) / self._temperature


class _Draw:
    """Leaves each row only its drawn token, which greedy decoding then takes."""

    def __init__(self, seeds: Sequence[str], device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(random.Random(seed).getrandbits(63)) for seed in seeds]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.float()
        rows = zip(scores.softmax(-1), self._generators, strict=True)
        drawn = torch.stack([torch.multinomial(chances, 1, generator=generator) for chances, generator in rows])
        return torch.full_like(scores, -torch.inf).scatter(1, drawn, 0.0)


def samplers(decoding: Decoding, keys: Sequence[str], device: torch.device) -> LogitsProcessorList:
    if not decoding.temperature:
        return LogitsProcessorList()
    steps: list[Any] = [_Temperature(decoding.temperature)]
    steps += [TopKLogitsWarper(decoding.top_k)] if decoding.top_k else []
    steps += [TopPLogitsWarper(decoding.top_p)] if decoding.top_p < 1 else []
    return LogitsProcessorList([*steps, _Draw([f"{decoding.seed} {key}" for key in keys], device)])
