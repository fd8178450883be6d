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


class ChannelNorm(torch.nn.RMSNorm):
    """A norm of queries or keys over all their heads together, so these must be on one rank."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        assert config.tensor_model_parallel_size == 1, "a norm over all heads cannot be sharded"
        super().__init__(config.num_attention_heads * hidden_size, eps=eps, dtype=config.params_dtype)

    def forward(self, heads: torch.Tensor) -> torch.Tensor:
        return super().forward(heads.flatten(-2)).view(heads.shape)
