"""What `verify` compares a model in OpenGVLab's format with.

transformers cannot read that format, so its tensors are renamed here. This must use nothing of the mapping or of the
decoders' rules: a fault in them would then be on both sides of the comparison.
"""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from megatron_patch.families.internvl.formats import adapt
from megatron_patch.families.internvl.inputs import InternVLInputs
from megatron_patch.families.internvl.tokenizer import load_tokenizer
from megatron_patch.files import read_json
from megatron_patch.models.conversion import config_for_loading
from megatron_patch.models.source import ModelSource

#: Applied in order, they turn a stored name into that of a parameter of transformers' model.
_TOWER = (
    (r"^vision_model\.", "model.vision_tower."),
    (r"class_embedding$", "cls_token"),
    (r"position_embedding$", "position_embeddings"),
    (r"\.patch_embedding\.", ".patch_embeddings.projection."),
    (r"\.encoder\.layers\.", ".encoder.layer."),
    (r"\.attn\.proj\.", ".attention.projection_layer."),
    (r"\.attn\.", ".attention."),
    (r"\.norm1\.", ".layernorm_before."),
    (r"\.norm2\.", ".layernorm_after."),
    (r"\.ls(\d)$", r".lambda_\1"),
    (r"^mlp1\.0\.", "model.multi_modal_projector.layer_norm."),
    (r"^mlp1\.1\.", "model.multi_modal_projector.linear_1."),
    (r"^mlp1\.3\.", "model.multi_modal_projector.linear_2."),
)
_LANGUAGE = (
    (r"^language_model\.(lm_head|output)\.", "lm_head."),
    (r"^language_model\.model\.", "model.language_model."),
    # InternLM2 runs as a Llama.
    (r"\.tok_embeddings\.", ".embed_tokens."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attention\.wo\.", ".self_attn.o_proj."),
    (r"\.attention\.", ".self_attn."),
    (r"\.feed_forward\.w1\.", ".mlp.gate_proj."),
    (r"\.feed_forward\.w2\.", ".mlp.down_proj."),
    (r"\.feed_forward\.w3\.", ".mlp.up_proj."),
)
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.")


def load(source: ModelSource, names: list[str], read: Callable[[str], torch.Tensor], dtype: torch.dtype) -> Any:
    """transformers' model, from the stored tensors with these names. Those of layers that were cut are not read."""
    model_class, config = transformers.InternVLForConditionalGeneration, config_for_loading(source)
    config.image_token_id = load_tokenizer(source.location.files).convert_tokens_to_ids("<IMG_CONTEXT>")
    with torch.device("meta"):
        outline = model_class(copy.deepcopy(config)).state_dict()
    state = {}
    for name in names:
        parameters, groups = _parameters(name, config)
        if (expert := _ONE_EXPERT.match(parameters[0])) and f"{expert[1]}.down_proj" in outline:
            state[parameters[0]] = read(name).to(dtype)  # transformers fuses them
        if parameters[0] not in outline:
            continue
        sizes = [len(outline[parameter]) // groups for parameter in parameters]
        parts = read(name).to(dtype).unflatten(0, (groups, -1)).split(sizes, dim=1)
        for parameter, part in zip(parameters, parts, strict=True):
            state[parameter] = part.reshape(outline[parameter].shape)
    model, report = model_class.from_pretrained(
        None, state_dict=state, config=config, dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"], f"transformers found no value for {report['missing_keys']}"
    adapt(model)
    return model


def as_stored(name: str, config: Any, values: dict[str, torch.Tensor]) -> torch.Tensor:
    """One stored tensor, from `values` under the names of transformers' parameters."""
    parameters, groups = _parameters(name, config)
    return torch.cat([values[parameter].unflatten(0, (groups, -1)) for parameter in parameters], dim=1).flatten(0, 1)


def _parameters(stored: str, config: Any) -> tuple[list[str], int]:
    """The parameters that a stored tensor holds, and the number of groups in which their rows take turns."""
    name = stored
    for pattern, replacement in _LANGUAGE if stored.startswith("language_model.") else _TOWER:
        name = re.sub(pattern, replacement, name)
    for fused, groups in ((".qkv.", 1), (".wqkv.", config.text_config.num_key_value_heads)):
        if fused in name:
            return [name.replace(fused, f".{part}_proj.") for part in "qkv"], groups
    return [name], 1


class OriginalProcessor(transformers.InternVLProcessor):
    """transformers' processor, set to OpenGVLab's rules: Pillow resizes, and a row's images share the tiles."""

    settings: dict[str, Any]  #: config.json

    def __call__(self, images: Any = None, videos: Any = None, **options: Any) -> Any:
        settings, tiled = self.settings, bool(self.settings.get("dynamic_image_size"))
        if videos:
            raise ValueError("it does not resize a video's frames as OpenGVLab's code does")
        if images and (not settings.get("use_thumbnail") if tiled else settings.get("pad2square")):
            raise ValueError("it always adds a thumbnail and never pads, unlike this model")
        most = (settings.get("max_dynamic_patch") or 12) // len(images or [None])
        tiles = {"crop_to_patches": tiled, "min_patches": settings.get("min_dynamic_patch") or 1, "max_patches": most}
        return super().__call__(images=images, **tiles, **options)


def processor(files: Path, inputs: InternVLInputs) -> OriginalProcessor:
    """The format has no chat template, so it is given ours."""
    config, tokenizer = read_json(files / "config.json"), copy.deepcopy(inputs.tokenizer)
    tokenizer.start_image_token, tokenizer.end_image_token = "<img>", "</img>"
    tokenizer.context_image_token, tokenizer.video_token = "<IMG_CONTEXT>", "<video>"
    for role in ("start", "end", "context"):
        token = getattr(tokenizer, f"{role}_image_token")
        setattr(tokenizer, f"{role}_image_token_id", tokenizer.convert_tokens_to_ids(token))
    side = config.get("force_image_size") or config["vision_config"]["image_size"]
    images = transformers.GotOcr2ImageProcessorPil(
        size={"height": side, "width": side}, image_mean=inputs.settings.mean, image_std=inputs.settings.std
    )
    tokens = (side // config["vision_config"].get("patch_size", 14) // 2) ** 2
    template = tokenizer.decode(list(inputs.start_ids)) + str(inputs.chat_template)
    original = OriginalProcessor(images, tokenizer, transformers.InternVLVideoProcessor(), tokens, template)
    original.settings = config
    return original
