"""The GPT-2 language model. It runs without dropout, whatever its config says: the released ones all ask for some."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.mapping import LayerNames
from megatron_patch.models.decoders.reading import refuse
from megatron_patch.models.decoders.tensors import decoder_rules

EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"
LAYER_NAMES = LayerNames(
    input_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_output="attn.c_proj",
    mlp_norm="ln_2",
    mlp_input=("mlp.c_fc",),
    mlp_output="mlp.c_proj",
)


def read_shape(config: Any, *, tied: bool, rope_axes: tuple[int, ...] | None = None) -> DecoderShape:
    activation = config.activation_function
    refuse(
        {
            f"activation_function={activation}": activation not in ("gelu", "gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights=false": not config.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
            "add_cross_attention": config.add_cross_attention,
            "rotary positions in GPT-2": rope_axes,
        }
    )
    return DecoderShape(
        layers=config.n_layer,
        hidden=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        ffn=config.n_inner or 4 * config.n_embd,
        gated=False,
        activation=activation,
        norm="LayerNorm",
        norm_eps=config.layer_norm_epsilon,
        qkv_bias=True,
        bias=True,
        vocab=config.vocab_size,
        tied=tied,
        pad_token=None,
        rope_axes=(),
        learned_positions=config.n_positions,
    )


def rules(shape: DecoderShape) -> Iterator[Rule]:
    table = (shape.learned_positions, shape.hidden)
    yield rename("embedding.position_embeddings.weight", "transformer.wpe.weight", table)
    for rule in decoder_rules(shape, LAYER_NAMES, embedding=EMBEDDING, layers="transformer.h", norm="transformer.ln_f"):
        is_conv1d = rule.key.startswith("decoder.") and len(rule.shape) == 2
        yield replace(rule, transposed=is_conv1d)
