"""Qwen2.5-VL's sizes, from transformers' config."""

from typing import Any

from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.qwen2_vl import config as qwen2_vl


def read_architecture(config: Any) -> Architecture:
    vision = config.vision_config
    tower = qwen2_vl.read_tower(
        vision,
        hidden=vision.hidden_size,
        ffn=vision.intermediate_size,
        gated=True,
        norm="RMSNorm",
        out_hidden=vision.out_hidden_size,
        window=vision.window_size // vision.spatial_merge_size // vision.patch_size,
        full_attention_layers=tuple(layer for layer in range(vision.depth) if layer in vision.fullatt_block_indexes),
    )
    return Architecture(qwen2_vl.read_decoder(config, tower), tower)


def keep_first_layers(config: Any, layers: int) -> None:
    qwen2_vl.keep_first_layers(config, layers)
    vision = config.vision_config
    # The released towers first attend to the whole frame in layer 7; a cut should exercise both kinds.
    vision.fullatt_block_indexes = [n for n in vision.fullatt_block_indexes if n < vision.depth] or [vision.depth - 1]
