"""Qwen3-VL's sizes and tensors. It is released under the names that it has in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.families.qwen2_vl import family as qwen2_vl
from megatron_patch.models.common.architecture import Architecture, DecoderShape, TowerShape
from megatron_patch.models.common.mapping import Mapping, merger_rules, renamed, stack_rules
from megatron_patch.models.decoders import QWEN3, LanguageModel, RopeAxes, with_experts
from megatron_patch.models.family import Family
from megatron_patch.models.serving import Serving, Videos

if TYPE_CHECKING:
    from megatron_patch.models.common.tower import Tower
    from megatron_patch.models.inputs import ChatInputs
    from megatron_patch.runtime.groups import Groups


def _read_mixture(config: Any, tied: bool, rope_axes: RopeAxes) -> DecoderShape:
    """transformers normalises its choices of experts, whatever `norm_topk_prob` says."""
    return with_experts(QWEN3.reader(config, tied, rope_axes), config, normalised=True)


@dataclass(frozen=True, kw_only=True)
class DeepStackShape(TowerShape):
    table_side: int  #: of the square table of learned positions
    taps: tuple[int, ...]  #: the layers whose outputs have a merger of their own, in the mergers' order

    @property
    def additions(self) -> int:
        return len(self.taps)

    @property
    def projector_weights(self) -> int:
        return (1 + len(self.taps)) * super().projector_weights


TOWER_LAYER = replace(qwen2_vl.TOWER_LAYER, mlp_input=("mlp.linear_fc1",), mlp_output="mlp.linear_fc2")
MERGER = ("norm", "linear_fc1", "linear_fc2")


class Qwen3VL(Family):
    language = QWEN3

    def read_architecture(self, config: Any) -> Architecture:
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
        decoder = self.language.read_shape(text, tied=config.tie_word_embeddings, rope_axes=rope_axes)
        return Architecture(decoder, tower)

    def build_mapping(self, architecture: Architecture) -> Mapping:
        assert isinstance(architecture.tower, DeepStackShape)
        language, live_name = self.language, qwen2_vl.live_name
        rules = renamed([*_tower_rules(architecture.tower), *language.rules(architecture.decoder)], live_name)
        return Mapping(rules, live_name(language.embedding), str, expert_layouts=language.expert_layouts)

    def build_tower(self, architecture: Any, groups: "Groups", inputs: "ChatInputs", config: Config) -> "Tower":
        from megatron_patch.families.qwen3_vl.vision import DeepStackTower

        return DeepStackTower(architecture.tower, groups, inputs.pixel_mean, inputs.pixel_std)

    def build_inputs(self, files: Path, data: DataConfig) -> "ChatInputs":
        from megatron_patch.families.qwen3_vl.inputs import Qwen3VLInputs

        return Qwen3VLInputs(files, data)

    def serving(self, files: Path, videos: Videos) -> Serving:
        from megatron_patch.families.qwen2_vl.serving import serving
        from megatron_patch.families.qwen3_vl.inputs import Qwen3ProcessorFiles

        return serving(files, self.read_config(files).vision_config, videos, Qwen3ProcessorFiles, _frame_limits)

    def keep_first_layers(self, config: Any, layers: int) -> None:
        text, vision = config.text_config, config.vision_config
        text.num_hidden_layers = min(layers, text.num_hidden_layers)
        vision.depth = min(layers, vision.depth)
        # The released towers are first tapped at layer 5 or later; a cut should exercise DeepStack all the same.
        taps = list(vision.deepstack_visual_indexes)[: min(vision.depth, text.num_hidden_layers)]
        vision.deepstack_visual_indexes = taps if all(n < vision.depth for n in taps) else list(range(len(taps)))


class Qwen3VLMoe(Qwen3VL):
    language = LanguageModel(_read_mixture, expert_layouts=("transposed", "fused"))


def _tower_rules(tower: DeepStackShape) -> Iterator[Rule]:
    kernel = (tower.hidden, tower.channels, tower.temporal_patch, tower.patch, tower.patch)
    yield rename("tower.patch_embedding.weight", "visual.patch_embed.proj.weight", kernel)
    yield rename("tower.patch_embedding.bias", "visual.patch_embed.proj.bias", (tower.hidden,))
    yield rename("tower.positions.weight", "visual.pos_embed.weight", (tower.table_side**2, tower.hidden))
    yield from stack_rules("tower.blocks", "visual.blocks", tower, TOWER_LAYER)
    yield from merger_rules("tower.projector", "visual.merger", MERGER, tower)
    for n in range(len(tower.taps)):
        name = f"visual.deepstack_merger_list.{n}"
        yield from merger_rules(f"tower.projector.deepstack_{n}", name, MERGER, tower, norm_squares=True)


def _frame_limits(budgets: Any) -> dict[str, int]:
    """In SGLang's terms. The least pixels count a whole video here, so they are left to the processor."""
    total = budgets.video_max_pixels // budgets.temporal_patch_size
    return {"min_pixels": budgets.token_side**2, "max_pixels": budgets.frame_max_pixels, "total_pixels": total}
