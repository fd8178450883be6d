"""An export's describing files, made to serve as the model was trained."""

import json
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from megatron_patch.checkpoint import descriptions
from megatron_patch.checkpoint.descriptions import (
    GENERATION_FILE,
    IMAGE_FILE,
    NESTED_FILE,
    PROCESSOR_FILES,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    VIDEO_FILE,
    JsonObject,
    Patches,
    apply_patches,
    copy_descriptions,
)
from megatron_patch.files import read_json, write_text

#: What a user would want to hear of, by whose settings it is. Other keys repeat these, or follow from them.
_ANNOUNCED = {
    "images": ("min_pixels", "max_pixels", "min_patches", "max_patches", "do_image_splitting", "size"),
    "videos": ("min_pixels", "max_pixels", "fps", "num_frames", "max_frames", "max_video_tokens", "size"),
    "config.json": ("template", "min_dynamic_patch", "max_dynamic_patch", "use_thumbnail", "pad2square"),
    GENERATION_FILE: ("eos_token_id",),
}


def write_descriptions(files: Path, folder: Path, patches: Patches) -> None:
    """As `copy_descriptions`, but the template and settings that trained then stand in every file that holds any."""
    copy_descriptions(files, folder, patches)
    descriptions.store_templates(folder, templates := descriptions.read_templates(folder))
    model_type = read_json(folder / "config.json")["model_type"]
    if model_type not in PROCESSOR_MAPPING_NAMES:  # transformers has no processor for it
        return
    if "default" in templates and "chat_template" not in ProcessorMixin.get_processor_dict(folder)[0]:
        write_text(folder / TEMPLATE_FILE, templates["default"])  # only the tokenizer had it
    image = _with_class(descriptions.image_settings(folder), "image", IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type))
    video = _with_class(descriptions.video_settings(folder), "video", VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type))
    descriptions.store_settings(folder, image, video)
    for name in (*PROCESSOR_FILES, TOKENIZER_FILE, "config.json"):
        if "processor_class" in descriptions.read_if_present(folder, name):
            apply_patches(folder, {name: {"processor_class": PROCESSOR_MAPPING_NAMES[model_type]}})


def _with_class(settings: JsonObject | None, medium: str, by_backend: Any) -> JsonObject | None:
    """Training uses the family's class, whatever the files name. transformers 4 called one backend's Fast."""
    key = f"{medium}_processor_type"
    if not (settings and settings.get(key) and by_backend) or settings[key].removesuffix("Fast") in by_backend.values():
        return settings
    return settings | {key: by_backend["torchvision"]}


def describe_changes(files: Path, patches: Patches) -> list[str]:
    """A line for each of the budgets, tiling and stop tokens in which `patches` make an export differ from `files`."""
    image = descriptions.image_settings(files) or {}
    nested = patches.get(NESTED_FILE, {})
    pairs = {
        "images": (image, nested.get("image_processor") or patches.get(IMAGE_FILE)),
        "videos": (
            descriptions.video_settings(files) or image,
            nested.get("video_processor") or patches.get(VIDEO_FILE),
        ),
        "config.json": (descriptions.read_if_present(files, "config.json"), patches.get("config.json")),
        GENERATION_FILE: (descriptions.read_if_present(files, GENERATION_FILE), patches.get(GENERATION_FILE)),
    }
    lines = []
    for name, (before, after) in pairs.items():
        before, after = _one_spelling(before), _one_spelling(after or {})
        changes = [
            f"{key}={json.dumps(after[key])} (was {json.dumps(before[key]) if key in before else 'unset'})"
            for key in _ANNOUNCED[name]
            if key in after and after[key] != before.get(key)
        ]
        if changes:
            lines.append(f"The export will have, {'in' if '.' in name else 'for'} {name}: {', '.join(changes)}")
    return lines


def _one_spelling(settings: JsonObject) -> JsonObject:
    size = settings.get("size")
    if not (isinstance(size, dict) and size.keys() >= {"shortest_edge", "longest_edge"}):
        return settings
    least, most = settings.get("min_pixels"), settings.get("max_pixels")
    pixels = {"min_pixels": least or size["shortest_edge"], "max_pixels": most or size["longest_edge"]}
    return {key: value for key, value in settings.items() if key != "size"} | pixels
