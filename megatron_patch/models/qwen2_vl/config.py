"""Qwen2-VL's sizes, from transformers' config."""

from typing import Any

from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import Architecture, DecoderShape, TowerShape
from megatron_patch.models.decoders import QWEN2


def read_architecture(config: Any) -> Architecture:
    vision = config.vision_config
    tower = read_tower(
        vision,
        hidden=vision.embed_dim,
        ffn=int(vision.embed_dim * vision.mlp_ratio),
        gated=False,
        norm="LayerNorm",
        out_hidden=vision.hidden_size,
        full_attention_layers=tuple(range(vision.depth)),
    )
    return Architecture(read_decoder(config, tower), tower)


def keep_first_layers(config: Any, layers: int) -> None:
    text, vision = config.text_config, config.vision_config
    text.num_hidden_layers = min(layers, text.num_hidden_layers)
    text.layer_types = text.layer_types[:layers]
    vision.depth = min(layers, vision.depth)


def read_decoder(config: Any, tower: TowerShape) -> DecoderShape:
    text = config.text_config
    check_widths(tower, text)
    sections = text.rope_parameters.get("mrope_section", [16, 24, 24])  # time, height, width
    rope_axes = tuple(section % 3 for section, count in enumerate(sections) for _ in range(count))
    return QWEN2.read_shape(text, tied=config.tie_word_embeddings, rope_axes=rope_axes)


def check_widths(tower: TowerShape, text: Any) -> None:
    if tower.out_hidden != text.hidden_size:
        raise UserError(f"config.json gives the tower {tower.out_hidden} outputs, but hidden_size={text.hidden_size}.")


def read_tower(vision: Any, *, hidden: int, kind: type[TowerShape] = TowerShape, **sizes: Any) -> TowerShape:
    if vision.hidden_act not in ("silu", "gelu", "gelu_pytorch_tanh", "quick_gelu"):
        raise UserError(f"config.json gives the tower hidden_act={vision.hidden_act}, which is not supported.")
    return kind(
        layers=vision.depth,
        hidden=hidden,
        heads=vision.num_heads,
        kv_heads=vision.num_heads,
        head_dim=hidden // vision.num_heads,
        activation=vision.hidden_act,
        norm_eps=1e-6,
        qkv_bias=True,
        bias=True,
        rope_theta=(getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 10000.0),
        channels=vision.in_channels,
        patch=vision.patch_size,
        temporal_patch=vision.temporal_patch_size,
        merge=vision.spatial_merge_size,
        **sizes,
    )
