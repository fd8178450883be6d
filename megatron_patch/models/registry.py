"""The supported families, by the `model_type` in config.json."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.errors import UserError
from megatron_patch.files import read_json


@dataclass(frozen=True)
class Family:
    """A folder with `config`, `mapping`, `model` and `inputs`, each imported only when it is used."""

    folder: str
    inputs_class: str

    def module(self, name: str) -> Any:
        return importlib.import_module(f"megatron_patch.models.{self.folder}.{name}")

    def inputs(self, files: Path, data: DataConfig) -> Any:
        return getattr(self.module("inputs"), self.inputs_class)(files, data)


FAMILIES = {
    "qwen2_vl": Family("qwen2_vl", "Qwen2VLInputs"),
    "qwen2_5_vl": Family("qwen2_5_vl", "Qwen25VLInputs"),
}


def family_of(files: Path) -> Family:
    if not (files / "config.json").exists():
        raise UserError(f"{files} has no config.json. Give a Hugging Face model folder or a Megatron checkpoint.")
    config = read_json(files / "config.json")
    if quantisation := config.get("quantization_config"):
        raise UserError(
            f"{files} is quantised with {str(quantisation.get('quant_method', 'an unnamed method')).upper()} "
            "(quantization_config in config.json), and cannot be trained or converted. Use the unquantised model."
        )
    if config.get("model_type") not in FAMILIES:
        raise UserError(f"{files} has model_type {config.get('model_type')}. Supported: {', '.join(FAMILIES)}.")
    return FAMILIES[config["model_type"]]
