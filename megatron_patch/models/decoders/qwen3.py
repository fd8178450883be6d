"""The Qwen3 language model: Llama with a norm on each head's queries and keys."""

from typing import Any

from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.decoders.llama import EMBEDDING, HEAD, rules
from megatron_patch.models.decoders.reading import read_llama_like

__all__ = ["EMBEDDING", "HEAD", "read_shape", "rules"]


def read_shape(config: Any, *, tied: bool, rope_axes: tuple[int, ...] | None = None) -> DecoderShape:
    bias = config.attention_bias
    return read_llama_like(config, tied, rope_axes, qkv_bias=bias, output_bias=bias, bias=False, qk_norm="head")
