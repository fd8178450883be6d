"""The vision encoders that a new model may start from. InternViT's blocks are DINOv2's, under other names."""

from dataclasses import dataclass, replace
from pathlib import Path

from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.common.processor import Keys
from megatron_patch.models.internvl.config_keys import native_tower_keys
from megatron_patch.models.internvl.mapping import NATIVE_TOWER, ORIGINAL_TOWER, TowerNames
from megatron_patch.models.source import read_transformers_config

DINOV2 = replace(
    NATIVE_TOWER,
    layer=replace(
        ORIGINAL_TOWER.layer,
        qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
        attention_output="attention.output.dense",
    ),
    scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
)


@dataclass(frozen=True)
class Encoder:
    keys: Keys  #: as the vision_config of transformers' InternVL
    names: TowerNames
    dropped: tuple[str, ...] = ()  #: its tensors that InternVL has no place for


def read_encoder(files: Path) -> Encoder:
    stored = read_json(files / "config.json")
    if (kind := stored.get("model_type")) == "intern_vit_6b":
        return Encoder(native_tower_keys(stored), ORIGINAL_TOWER)
    if kind not in ("internvl_vision", "dinov2"):
        raise UserError(
            f"model.vision has model_type {kind}. Give an InternViT or a DINOv2 without registers for a chat model, "
            "or a SAM for a region captioner."
        )
    config = read_transformers_config(files)
    if kind == "internvl_vision":
        return Encoder(stored | {key: list(getattr(config, key)) for key in ("image_size", "patch_size")}, NATIVE_TOWER)
    if config.use_swiglu_ffn:
        raise UserError("model.vision has use_swiglu_ffn, which InternVL's tower lacks. Use a smaller DINOv2.")
    as_internvit = config.to_dict() | {
        "intermediate_size": int(config.hidden_size * config.mlp_ratio),
        "norm_type": "layer_norm",
        "qk_normalization": False,
        "initializer_factor": config.layerscale_value,
    }
    dropped = ("embeddings.mask_token", "layernorm.weight", "layernorm.bias")
    return Encoder(native_tower_keys(as_internvit), DINOV2, dropped)
