"""An export's describing files, made to serve as the model was trained, and its provenance and model card."""

import json
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from transformers import ProcessorMixin
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

from megatron_patch.checkpoint import descriptions
from megatron_patch.checkpoint.descriptions import (
    CARD_FILE,
    GENERATION_FILE,
    IMAGE_FILE,
    NESTED_FILE,
    PROCESSOR_FILES,
    PROVENANCE_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    VIDEO_FILE,
    JsonObject,
    Patches,
    apply_patches,
    copy_descriptions,
)
from megatron_patch.config.schema import all_keys
from megatron_patch.files import read_json, write_json, write_text
from megatron_patch.models.source import ModelSource
from megatron_patch.version import __version__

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


_LIBRARIES = ("megatron-core", "transformers", "torch")
_METRICS = ("loss", "eval_loss", "eval_token_accuracy")
_SAYS_LITTLE = re.compile(r"hf|adapter|checkpoints|step_\d+|shards")


def write_provenance(source: ModelSource, folder: Path, adapter: bool = False) -> None:
    """`source` is the model before any merge or change of format. Both files get published: no path or free text."""
    facts = _facts(source)
    write_json(folder / PROVENANCE_FILE, facts)
    write_text(folder / CARD_FILE, _card(facts, adapter))


def _facts(source: ModelSource) -> dict[str, Any]:
    manifest, adapter = source.location.manifest, source.adapter
    training = (manifest and manifest.training) or {}
    keys = training.get("keys") or training.get("settings", {})
    parts = [keys[key] for key in ("model.vision", "model.language") if keys.get(key)]
    published = [name for name, key in all_keys().items() if "published" in key.traits]
    facts = {
        "task": source.location.task,
        "base": _names(parts or training.get("model_path") or (adapter.base if adapter else None)),
        "data": _names(keys.get("data.path")),
        "step": training.get("step"),
        "samples": training.get("samples"),
        "lora": adapter and {"rank": adapter.rank, "alpha": adapter.alpha},
        "keys": {key: keys[key] for key in published if keys.get(key) not in (None, [])},
        "metrics": {name: value for name, value in training.get("metrics", {}).items() if name in _METRICS},
        "versions": {"megatron-patch": __version__} | {name: version(name) for name in _LIBRARIES},
    }
    return {name: value for name, value in facts.items() if value not in (None, "", {})}


def _names(paths: str | list[str] | None) -> str:
    return " and ".join(map(_name, [paths] if isinstance(paths, str) else paths or []))


def _name(path: str) -> str:
    """A hub id whole. Of a path or an address, only the end: the rest may name a person, or hold a secret."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", path):
        return "/".join(cached.groups())
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        return path
    parts = [part for part in re.sub(r"^\w+://[^/]*|\?.*", "", path).split("/") if part not in ("", ".", "..")]
    last = max((place for place, part in enumerate(parts) if not _SAYS_LITTLE.fullmatch(part)), default=0)
    return re.sub(r"[^\w./{}*+=-]", "_", "/".join(parts[last:]))


def _card(facts: dict[str, Any], adapter: bool) -> str:
    rows: dict[str, Any] = {}
    for name, value in facts.items():
        prefix = "lora." if name == "lora" else ""
        rows |= {prefix + key: each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    title = ("A LoRA adapter" if adapter else "A model") + (f" made from {facts['base']}" if "base" in facts else "")
    return "\n".join(
        [
            *("---", "tags:", "- megatron-patch", "---", ""),
            f"# {title}",
            "",
            f"Exported by megatron-patch. `{PROVENANCE_FILE}` holds the same facts. The base model's licence applies.",
            "",
            *("| Name | Value |", "|---|---|"),
            *(f"| {name} | `{value}` |" for name, value in rows.items()),
            "",
        ]
    )
