"""Qwen2-VL and Qwen2.5-VL: their sizes, from transformers' config, and their tensors."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.checkpoint.mapping import rename
from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import Architecture, DecoderShape, TowerShape
from megatron_patch.models.common.mapping import LayerNames, Mapping, merger_rules, stack_rules
from megatron_patch.models.decoders import QWEN2
from megatron_patch.models.family import Family
from megatron_patch.models.serving import Serving, Videos

if TYPE_CHECKING:
    from megatron_patch.models.common.tower import Tower
    from megatron_patch.models.inputs import ChatInputs
    from megatron_patch.runtime.groups import Groups


#: In memory -> as released. transformers holds the tower and the decoder under `model`, and can save them that way.
PREFIXES = {"model.visual.": "visual.", "model.language_model.": "model."}
TOWER_LAYER = LayerNames(
    input_norm="norm1",
    qkv=("attn.qkv",),
    attention_output="attn.proj",
    mlp_norm="norm2",
    mlp_input=("mlp.fc1",),
    mlp_output="mlp.fc2",
)


class Qwen2VL(Family):
    tower_layer = TOWER_LAYER

    def read_architecture(self, config: Any) -> Architecture:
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

    def build_mapping(self, architecture: Architecture) -> Mapping:
        tower = architecture.tower
        kernel = (tower.hidden, tower.channels, tower.temporal_patch, tower.patch, tower.patch)
        rules = [
            rename("tower.patch_embedding.weight", "visual.patch_embed.proj.weight", kernel),
            *stack_rules("tower.blocks", "visual.blocks", tower, self.tower_layer),
            *merger_rules("tower.projector", "visual.merger", ("ln_q", "mlp.0", "mlp.2"), tower),
            *QWEN2.rules(architecture.decoder),
        ]
        return Mapping(rules, QWEN2.embedding, partial(swap_prefix, PREFIXES.items()), live_name)

    def build_tower(self, architecture: Any, groups: "Groups", inputs: "ChatInputs", config: Config) -> "Tower":
        from megatron_patch.families.qwen2_vl.vision import QwenTower

        return QwenTower(architecture.tower, groups, inputs.pixel_mean, inputs.pixel_std)

    def build_inputs(self, files: Path, data: DataConfig) -> "ChatInputs":
        from megatron_patch.families.qwen2_vl.inputs import Qwen2VLInputs

        return Qwen2VLInputs(files, data)

    def serving(self, files: Path, videos: Videos) -> Serving:
        from megatron_patch.families.qwen2_vl.serving import serving

        return serving(files, self.read_config(files).vision_config, videos)

    def keep_first_layers(self, config: Any, layers: int) -> None:
        text, vision = config.text_config, config.vision_config
        text.num_hidden_layers = min(layers, text.num_hidden_layers)
        text.layer_types = text.layer_types[:layers]
        vision.depth = min(layers, vision.depth)


class Qwen25VL(Qwen2VL):
    """Its tower has a gated MLP, and attends within windows."""

    tower_layer = replace(TOWER_LAYER, mlp_input=("mlp.gate_proj", "mlp.up_proj"), mlp_output="mlp.down_proj")

    def read_architecture(self, config: Any) -> Architecture:
        vision = config.vision_config
        tower = read_tower(
            vision,
            hidden=vision.hidden_size,
            ffn=vision.intermediate_size,
            gated=True,
            norm="RMSNorm",
            out_hidden=vision.out_hidden_size,
            window=vision.window_size // vision.spatial_merge_size // vision.patch_size,
            full_attention_layers=tuple(n for n in range(vision.depth) if n in vision.fullatt_block_indexes),
        )
        return Architecture(read_decoder(config, tower), tower)

    def build_inputs(self, files: Path, data: DataConfig) -> "ChatInputs":
        from megatron_patch.families.qwen2_vl.inputs import Qwen25VLInputs

        return Qwen25VLInputs(files, data)

    def keep_first_layers(self, config: Any, layers: int) -> None:
        super().keep_first_layers(config, layers)
        vision = config.vision_config
        # The released towers first attend to the whole frame in layer 7; a cut should exercise both kinds.
        kept = [layer for layer in vision.fullatt_block_indexes if layer < vision.depth]
        vision.fullatt_block_indexes = kept or [vision.depth - 1]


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


def swap_prefix(prefixes: Iterable[tuple[str, str]], name: str) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes if name.startswith(old)), name)


def live_name(name: str) -> str:
    return swap_prefix(zip(PREFIXES.values(), PREFIXES, strict=True), name)
