"""The Qwen2 language model."""

from collections.abc import Iterator
from typing import Any

from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.mapping import HEAD, LayerNames, norm_rules, stack_rules

EMBEDDING = "model.embed_tokens.weight"
LAYER_NAMES = LayerNames(
    input_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_input=("mlp.gate_proj", "mlp.up_proj"),
    mlp_output="mlp.down_proj",
)


def read_shape(config: Any, *, tied: bool, rope_axes: tuple[int, ...]) -> DecoderShape:
    """`config` is transformers' text config."""
    rope_type = config.rope_parameters["rope_type"]
    unsupported = {
        f"rotary scaling of type {rope_type}": rope_type != "default",
        "use_sliding_window": "sliding_attention" in config.layer_types,
        f"attention_dropout={config.attention_dropout}": config.attention_dropout,
        f"hidden_act={config.hidden_act}": config.hidden_act != "silu",
    }
    if found := [setting for setting, present in unsupported.items() if present]:
        raise UserError(f"config.json asks for {' and '.join(found)}, which megatron-patch does not support.")
    head_dim = config.hidden_size // config.num_attention_heads
    if 2 * len(rope_axes) != head_dim:
        raise UserError(f"mrope_section in config.json adds up to {len(rope_axes)}, not half the head size {head_dim}.")
    return DecoderShape(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        ffn=config.intermediate_size,
        gated=True,
        activation="silu",
        norm="RMSNorm",
        norm_eps=config.rms_norm_eps,
        qkv_bias=True,
        bias=False,
        rope_theta=config.rope_parameters["rope_theta"],
        vocab=config.vocab_size,
        tied=tied,
        pad_token=config.pad_token_id,
        rope_axes=rope_axes,
    )


def rules(shape: DecoderShape) -> Iterator[Rule]:
    table, padded = (shape.vocab, shape.hidden), (shape.padded_vocab, shape.hidden)
    yield rename("embedding.word_embeddings.weight", EMBEDDING, table, padded)
    yield from stack_rules("decoder", "model.layers", shape, LAYER_NAMES)
    yield from norm_rules("decoder.final_layernorm", "model.norm", shape)
    if not shape.tied:
        yield rename("output_layer.weight", HEAD, table, padded)
