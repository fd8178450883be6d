"""InternVL's sizes, and its config.json in OpenGVLab's format and in transformers', each from the other."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, InternVLConfig, PreTrainedConfig

from megatron_patch.checkpoint.descriptions import JsonObject
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.tiling import MERGE
from megatron_patch.files import read_json
from megatron_patch.models.common.architecture import Architecture, ViTShape
from megatron_patch.models.decoders import decoder_for, llama_keys, refuse

ORIGINAL, NATIVE = "internvl_chat", "internvl"
DROPPED_BLOCKS = "dropped_tower_blocks"  #: in config.json: how many an export left out after the select layer
FOLDED = "folded_normalisation"  #: and the mean and deviation that an export moved into the patch embedding
CLASSES = {
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "llama": "LlamaForCausalLM",
    "internlm2": "InternLM2ForCausalLM",
    "phi3": "Phi3ForCausalLM",
}
#: OpenGVLab's key for the tower -> (transformers' key, the value where OpenGVLab's config has none)
TOWER_KEYS: dict[str, tuple[str, Any]] = {
    "hidden_size": ("hidden_size", 3200),
    "intermediate_size": ("intermediate_size", 12800),
    "num_hidden_layers": ("num_hidden_layers", 48),
    "num_attention_heads": ("num_attention_heads", 25),
    "num_channels": ("num_channels", 3),
    "image_size": ("image_size", 224),
    "patch_size": ("patch_size", 14),
    "qkv_bias": ("attention_bias", False),
    "qk_normalization": ("use_qk_norm", True),
    "norm_type": ("norm_type", "rms_norm"),
    "layer_norm_eps": ("layer_norm_eps", 1e-6),
    "hidden_act": ("hidden_act", "gelu"),
    "attention_dropout": ("attention_dropout", 0.0),
    "dropout": ("projection_dropout", 0.0),
    "initializer_factor": ("layer_scale_init_value", 0.1),
}
_SQUARES = ("image_size", "patch_size")  # one side for OpenGVLab, and both for transformers
_TYPE_KEYS = ("dtype", "torch_dtype")
_UNDECLARED = ("head_dim", "partial_rotary_factor", "rope_scaling", "rope_theta", *_TYPE_KEYS)


def language_kind(section: JsonObject) -> str:
    """OpenGVLab's code goes by the class's name, whatever `model_type` says."""
    named = (section.get("architectures") or [None])[0]
    kind = next((kind for kind, name in CLASSES.items() if name == named), section.get("model_type") or named)
    decoder_for("gpt_oss" if named == "GptOssForCausalLM" else kind)
    return str(kind)


def native_language_keys(section: JsonObject) -> JsonObject:
    """Only what the model's class reads. OpenGVLab's configs also name their own code and flash attention."""
    if (kind := language_kind(section)) == "internlm2":
        return llama_keys(section) | _picked(section, _TYPE_KEYS)
    declared, general = ({f.name for f in dataclasses.fields(c)} for c in (CONFIG_MAPPING[kind], PreTrainedConfig))
    keys = _picked(section, (*declared - general, *_UNDECLARED))
    if "num_local_experts" in section:  # as transformers 5 saves it. It reads both names, and all others only this one
        keys["num_experts"] = section["num_local_experts"]
    if rope := dict(keys.pop("rope_parameters", None) or {}):  # transformers 4 would silently pass this key over
        keys |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        scaling = rope.get("rope_type") or rope.get("type") or "default"
        keys["rope_scaling"] = None if scaling == "default" else rope | {"rope_type": scaling, "type": scaling}
        if kind == "phi3" and scaling == "longrope":  # there it allows just three keys
            keys |= _picked(rope, ("original_max_position_embeddings",))
            kept = _picked(rope, ("short_factor", "long_factor", "factor", "attention_factor"))
            keys["rope_scaling"] = kept | {"type": scaling}
    return {"architectures": [CLASSES.get(kind, "")], "model_type": kind, **keys}


def native_tower_keys(section: JsonObject) -> JsonObject:
    keys = {native: section.get(original, usual) for original, (native, usual) in TOWER_KEYS.items()}
    return {"model_type": "internvl_vision", **keys, **{key: _both(keys[key]) for key in _SQUARES}}


def native_model_keys(tower: JsonObject, language: JsonObject) -> JsonObject:
    return {
        "architectures": ["InternVLForConditionalGeneration"],
        "model_type": NATIVE,
        "downsample_ratio": 1 / MERGE,
        "image_seq_length": (tower["image_size"][0] // tower["patch_size"][0] // MERGE) ** 2,
        "vision_feature_layer": -1,
        "tie_word_embeddings": language.get("tie_word_embeddings", False),
        "vision_config": tower,
        "text_config": language,
        **_picked(language, _TYPE_KEYS),
    }


def native_keys(original: JsonObject) -> JsonObject:
    tower, language = native_tower_keys(original["vision_config"]), native_language_keys(original["llm_config"])
    return native_model_keys(tower, language) | {
        "vision_feature_layer": original.get("select_layer", -1),
        **_picked(original, ("downsample_ratio", *_TYPE_KEYS)),
    }


def original_keys(native: JsonObject, config: Any) -> JsonObject:
    """`config` is `native` with transformers' defaults. OpenGVLab's code runs on transformers 4, and gets its keys."""
    text, code = config.text_config, "modeling_internvl_chat.InternVLChatModel"
    tower = {original: getattr(config.vision_config, key) for original, (key, _) in TOWER_KEYS.items()}
    language = native_language_keys(text.to_dict() | {"architectures": [CLASSES[text.model_type]]})
    language["rope_scaling"] = _strict_scaling(language["rope_scaling"])
    language["tie_word_embeddings"] = config.tie_word_embeddings
    dtype = {"torch_dtype": native.get("dtype") or native.get("torch_dtype")}
    language.pop("dtype", None)
    return {
        "architectures": ["InternVLChatModel"],
        "model_type": ORIGINAL,
        "auto_map": {
            "AutoConfig": "configuration_internvl_chat.InternVLChatConfig",
            "AutoModel": code,
            "AutoModelForCausalLM": code,
        },
        "downsample_ratio": config.downsample_ratio,
        "ps_version": "v2",
        "select_layer": config.vision_feature_layer,
        "vision_config": {"model_type": "intern_vit_6b", **tower, **{key: tower[key][0] for key in _SQUARES}},
        "llm_config": language | dtype,
        **dtype,
    }


def _strict_scaling(scaling: JsonObject | None) -> JsonObject | None:
    """As the released configs have it."""
    if scaling and scaling["type"] in ("linear", "dynamic"):
        return _picked(scaling, ("type", "factor"))
    if scaling and scaling["type"] == "longrope":
        unsupported = ("factor", "attention_factor")
        refuse({f"{key} in rope_scaling, in OpenGVLab's format": scaling.get(key) for key in unsupported})
        return scaling | {"type": "su"}
    return scaling


def _both(side: int | Sequence[int]) -> list[int]:
    return [side, side] if isinstance(side, int) else list(side)


def _picked(section: JsonObject, keys: tuple[str, ...]) -> JsonObject:
    return {key: value for key, value in section.items() if key in keys}


NORMS: dict[str, Any] = {"layer_norm": "LayerNorm", "rms_norm": "RMSNorm"}


class InternViTShape(ViTShape):
    layer_scale = True

    @property
    def projector(self) -> "InternViTShape":
        """Its norm is the same for both kinds of tower."""
        return replace(self, norm="LayerNorm", norm_eps=1e-5, qk_norm=None)


@dataclass(frozen=True)
class InternVLArchitecture(Architecture):
    tower: InternViTShape
    language: str  #: the decoder whose tensor names the files use
    original: bool  #: the files are in OpenGVLab's format
    dropped_blocks: int  #: of the tower, by an earlier export

    def last_drop_path(self, of_whole_tower: float) -> float:
        """The chance in the last block that is left, so that each block keeps the one it had before the cut."""
        last = max(self.tower.layers - 1, 0)
        return of_whole_tower * (last / (last + self.dropped_blocks) if self.dropped_blocks else 1)


def read_config(files: Path) -> Any:
    """What transformers' class cannot say goes into further attributes, such as `original_language`."""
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
    setattr(config, DROPPED_BLOCKS, stored.get(DROPPED_BLOCKS, 0))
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
        dropped_blocks=getattr(config, DROPPED_BLOCKS),
    )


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
    return InternViTShape.from_config(
        vision,
        class_token=True,
        batch_axis=True,
        norm=NORMS[vision.norm_type],
        qkv_bias=vision.attention_bias,
        qk_norm="channels" if vision.use_qk_norm else None,
        shardable=not vision.use_qk_norm,
        patch=patch,
        merge=MERGE,
        out_hidden=config.text_config.hidden_size,
        side=size // patch,
        used_layers=used_layers(config),
        by_columns=config.by_columns,
    )


def used_layers(config: Any) -> int:
    depth, selected = config.vision_config.num_hidden_layers, config.vision_feature_layer
    if not isinstance(selected, int) or not -depth - 1 <= selected <= depth:
        raise UserError(f"The select layer is {selected}. Set it to one number from {-depth - 1} to {depth}.")
    return selected % (depth + 1)
