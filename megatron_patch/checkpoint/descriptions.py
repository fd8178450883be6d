"""The files that describe a model: its config, tokenizer, template and processor."""

import re
import shutil
from pathlib import Path
from typing import Any

from megatron_patch.files import read_json, write_json

# Weights in any format, and what a Trainer leaves beside them.
_NOT_COPIED = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|msgpack|index\.json)|(trainer_state|adapter_config)\.json|\..*"
)

Patches = dict[str, dict[str, Any]]  #: file name -> top-level JSON keys to set


def merge_patches(earlier: Patches, later: Patches) -> Patches:
    return {name: earlier.get(name, {}) | later.get(name, {}) for name in earlier | later}


def copy_descriptions(source: Path, destination: Path, patches: Patches) -> None:
    """Copies config, tokenizer, template and processor files byte for byte, but for the keys in `patches`."""
    destination.mkdir(exist_ok=True)
    for file in [*source.iterdir(), *source.glob("additional_chat_templates/*.jinja")]:
        if file.is_file() and not _NOT_COPIED.fullmatch(file.name):
            copy = destination / file.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    apply_patches(destination, patches)


def apply_patches(folder: Path, patches: Patches) -> None:
    for name, keys in patches.items():
        file = folder / name
        content = read_json(file) if file.exists() else {}
        if content | keys != content:
            write_json(file, content | keys)
