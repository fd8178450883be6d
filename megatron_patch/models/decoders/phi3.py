"""The Phi-3 language model: Llama with stacked projections."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.decoders import llama
from megatron_patch.models.decoders.reading import read_llama_like, refuse
from megatron_patch.models.decoders.tensors import decoder_rules

EMBEDDING, HEAD = llama.EMBEDDING, llama.HEAD
LAYER_NAMES = replace(llama.LAYER_NAMES, qkv=("self_attn.qkv_proj",), mlp_input=("mlp.gate_up_proj",))


def read_shape(config: Any, *, tied: bool, rope_axes: tuple[int, ...] | None = None) -> DecoderShape:
    refuse({f"resid_pdrop={config.resid_pdrop}": config.resid_pdrop})
    return read_llama_like(
        config, tied, rope_axes, partial_rotary=True, qkv_bias=False, bias=False, sliding_window=config.sliding_window
    )


def rules(shape: DecoderShape) -> Iterator[Rule]:
    return decoder_rules(shape, LAYER_NAMES)
