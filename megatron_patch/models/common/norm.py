"""Norms that work under sequence parallelism, which Megatron's torch ones refuse."""

from typing import Any

import torch


def build_norm(config: Any, hidden_size: int, eps: float, **_: Any) -> torch.nn.Module:
    kind = torch.nn.RMSNorm if config.normalization == "RMSNorm" else torch.nn.LayerNorm
    norm = kind(hidden_size, eps=eps, dtype=config.params_dtype)
    for parameter in norm.parameters():
        # Each rank sees a part of the sequence, so Megatron must sum this gradient over them.
        parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return norm
