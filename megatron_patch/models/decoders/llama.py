"""The Llama language model, which SmolLM and Yi are too."""

from collections.abc import Iterator
from typing import Any

from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.mapping import HEAD, LayerNames
from megatron_patch.models.decoders.reading import read_llama_like
from megatron_patch.models.decoders.tensors import EMBEDDING, decoder_rules

__all__ = ["EMBEDDING", "HEAD", "LAYER_NAMES", "read_shape", "rules"]

LAYER_NAMES = LayerNames(
    input_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_input=("mlp.gate_proj", "mlp.up_proj"),
    mlp_output="mlp.down_proj",
    qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
)


def read_shape(config: Any, *, tied: bool, rope_axes: tuple[int, ...] | None = None) -> DecoderShape:
    bias = config.attention_bias
    return read_llama_like(config, tied, rope_axes, qkv_bias=bias, output_bias=bias, bias=config.mlp_bias)


def rules(shape: DecoderShape) -> Iterator[Rule]:
    return decoder_rules(shape, LAYER_NAMES)
