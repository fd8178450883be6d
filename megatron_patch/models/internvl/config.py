"""InternVL's sizes. A config in OpenGVLab's format is read as the transformers config that means the same."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import InternVLConfig

from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.common.architecture import Architecture, TowerShape
from megatron_patch.models.decoders import decoder_for, refuse
from megatron_patch.models.internvl.config_keys import ORIGINAL, language_kind, native_keys
from megatron_patch.models.internvl.tiling import MERGE
from megatron_patch.models.internvl.tokenizer import load_tokenizer

__all__ = ["keep_first_layers", "load_tokenizer", "read_architecture", "read_config"]

NORMS: dict[str, Any] = {"layer_norm": "LayerNorm", "rms_norm": "RMSNorm"}


@dataclass(frozen=True, kw_only=True)
class InternViTShape(TowerShape):
    side: int  #: of a tile, in patches
    used_layers: int  #: the blocks up to the select layer. Later ones are stored, but never run.
    by_columns: bool  #: pixel shuffle v1, which emits a tile's tokens column by column

    @property
    def projector_hidden(self) -> int:
        return self.out_hidden

    @property
    def projector(self) -> "InternViTShape":
        """Its norm is the same for both kinds of tower."""
        return replace(self, norm="LayerNorm", norm_eps=1e-5, qk_norm=None)

    def frame_flops(self, height: int, width: int) -> float:
        unused = replace(self, layers=self.layers - self.used_layers)
        return super().frame_flops(height, width) - unused.forward_flops(height * width, (height * width) ** 2)


@dataclass(frozen=True)
class InternVLArchitecture(Architecture):
    tower: InternViTShape
    language: str  #: the decoder whose tensor names the files use
    original: bool  #: the files are in OpenGVLab's format


def read_config(files: Path) -> Any:
    """What transformers' class cannot say goes into the further attributes `original_language` and `by_columns`."""
    stored = read_json(path := files / "config.json")
    original = stored.get("model_type") == ORIGINAL
    if original and stored.get("ps_version", "v1") not in ("v1", "v2"):
        raise UserError(f"{path} has ps_version={stored['ps_version']}. Set it to v1 or v2.")
    try:
        config = InternVLConfig.from_dict(native_keys(stored) if original else stored)
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{path} lacks or misspells {error}. Copy it from the checkpoint again.") from None
    except Exception as error:  # its validators raise many types
        raise UserError(f"transformers cannot read {path}: {error}") from None
    if not original and "tie_word_embeddings" not in stored:  # as the released ones, from before it moved to the top
        config.tie_word_embeddings = config.text_config.tie_word_embeddings
    config.original_language = language_kind(stored["llm_config"]) if original else None
    config.by_columns = original and stored.get("ps_version", "v1") == "v1"
    return config


def read_architecture(config: Any) -> InternVLArchitecture:
    text = config.text_config
    decoder = decoder_for(text.model_type)
    refuse({"GPT-2 as InternVL's language model": text.model_type == "gpt2"})
    return InternVLArchitecture(
        decoder.read_shape(text, tied=config.tie_word_embeddings),
        _read_tower(config),
        language=config.original_language or text.model_type,
        original=config.original_language is not None,
    )


def keep_first_layers(config: Any, layers: int) -> None:
    text, vision = config.text_config, config.vision_config
    text.num_hidden_layers = min(layers, text.num_hidden_layers)
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:layers]
    config.vision_feature_layer = min(layers, _used_layers(config))
    vision.num_hidden_layers = min(layers, vision.num_hidden_layers)


def _read_tower(config: Any) -> InternViTShape:
    vision = config.vision_config
    (size, other_size), (patch, other_patch) = vision.image_size, vision.patch_size
    dropouts = ("hidden_dropout_prob", "attention_dropout", "projection_dropout")
    refuse(
        {
            f"downsample_ratio={config.downsample_ratio}": config.downsample_ratio != 1 / MERGE,
            f"projector_hidden_act={config.projector_hidden_act}": config.projector_hidden_act != "gelu",
            "the class token among the features": config.vision_feature_select_strategy != "default",
            "tiles or patches that are not square": (size, patch) != (other_size, other_patch),
            f"a tower with hidden_act={vision.hidden_act}": vision.hidden_act not in ("gelu", "gelu_pytorch_tanh"),
            f"a tower with norm_type={vision.norm_type}": vision.norm_type not in NORMS,
            "a tower with dropout": any(getattr(vision, key) for key in dropouts),
            "use_mean_pooling=false": not vision.use_mean_pooling,
            "use_mask_token": vision.use_mask_token,
            "use_absolute_position_embeddings=false": not vision.use_absolute_position_embeddings,
            # transformers fixes this norm's epsilon, while OpenGVLab's code takes the other norms'.
            f"QK norm with layer_norm_eps={vision.layer_norm_eps}": vision.use_qk_norm
            and vision.layer_norm_eps != 1e-6,
        }
    )
    if size % (patch * MERGE):
        raise UserError(f"config.json gives the tower image_size={size}, which is no multiple of {patch * MERGE}.")
    return InternViTShape(
        layers=vision.num_hidden_layers,
        hidden=vision.hidden_size,
        heads=vision.num_attention_heads,
        kv_heads=vision.num_attention_heads,
        head_dim=vision.hidden_size // vision.num_attention_heads,
        ffn=vision.intermediate_size,
        gated=False,
        activation=vision.hidden_act,
        norm=NORMS[vision.norm_type],
        norm_eps=vision.layer_norm_eps,
        qkv_bias=vision.attention_bias,
        bias=True,
        qk_norm="channels" if vision.use_qk_norm else None,
        shardable=not vision.use_qk_norm,
        channels=vision.num_channels,
        patch=patch,
        temporal_patch=1,
        merge=MERGE,
        out_hidden=config.text_config.hidden_size,
        side=size // patch,
        used_layers=_used_layers(config),
        by_columns=config.by_columns,
    )


def _used_layers(config: Any) -> int:
    depth, selected = config.vision_config.num_hidden_layers, config.vision_feature_layer
    if not isinstance(selected, int) or not -depth - 1 <= selected <= depth:
        raise UserError(f"The select layer is {selected}. Set it to one number from {-depth - 1} to {depth}.")
    return selected % (depth + 1)
