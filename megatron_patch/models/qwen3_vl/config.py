"""Qwen3-VL's sizes, from transformers' config."""

import math
from dataclasses import dataclass
from typing import Any

from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import Architecture, TowerShape
from megatron_patch.models.decoders import QWEN3
from megatron_patch.models.qwen2_vl import config as qwen2_vl


@dataclass(frozen=True, kw_only=True)
class DeepStackShape(TowerShape):
    table_side: int  #: of the square table of learned positions
    taps: tuple[int, ...]  #: the layers whose outputs have a merger of their own, in the mergers' order

    @property
    def projector_weights(self) -> int:
        return (1 + len(self.taps)) * super().projector_weights


def read_architecture(config: Any) -> Architecture:
    text, vision = config.text_config, config.vision_config
    taps, side = tuple(vision.deepstack_visual_indexes), math.isqrt(vision.num_position_embeddings)
    if len(set(taps) & set(range(vision.depth))) < len(taps) or len(taps) > text.num_hidden_layers:
        raise UserError(
            f"deepstack_visual_indexes={list(taps)} in config.json must name different layers among the tower's "
            f"{vision.depth}, and no more than the decoder's {text.num_hidden_layers}."
        )
    if side**2 != vision.num_position_embeddings:
        raise UserError(f"num_position_embeddings={vision.num_position_embeddings} in config.json is not a square.")
    tower = qwen2_vl.read_tower(
        vision,
        kind=DeepStackShape,
        hidden=vision.hidden_size,
        ffn=vision.intermediate_size,
        gated=False,
        norm="LayerNorm",
        out_hidden=vision.out_hidden_size,
        full_attention_layers=tuple(range(vision.depth)),
        table_side=side,
        taps=taps,
    )
    qwen2_vl.check_widths(tower, text)
    # The axes take turns: time, height, width. Once height or width has had its share, time takes its turns too.
    sections = text.rope_parameters.get("mrope_section", [24, 20, 20])
    rope_axes = tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in range(text.head_dim // 2))
    return Architecture(QWEN3.read_shape(text, tied=config.tie_word_embeddings, rope_axes=rope_axes), tower)


def keep_first_layers(config: Any, layers: int) -> None:
    text, vision = config.text_config, config.vision_config
    text.num_hidden_layers = min(layers, text.num_hidden_layers)
    vision.depth = min(layers, vision.depth)
    # The released towers are first tapped at layer 5 or later; a cut should exercise DeepStack all the same.
    taps = list(vision.deepstack_visual_indexes)[: min(vision.depth, text.num_hidden_layers)]
    vision.deepstack_visual_indexes = taps if all(n < vision.depth for n in taps) else list(range(len(taps)))
