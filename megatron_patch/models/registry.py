"""The supported families, by the `model_type` in config.json."""

import importlib.util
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
    inputs_class: str | None  #: None for a model that does not chat
    task: str = "chat"
    marks: tuple[str, ...] = ()  #: tokens that are replaced before the model sees them, and so need no row

    def module(self, name: str) -> Any:
        return importlib.import_module(f"megatron_patch.models.{self.folder}.{name}")

    def has(self, name: str) -> bool:
        return importlib.util.find_spec(f"megatron_patch.models.{self.folder}.{name}") is not None

    def inputs(self, files: Path, data: DataConfig) -> Any:
        if self.inputs_class is None:
            raise UserError(f"{files} captions regions and does not chat. Use `megatron-patch caption`.")
        return getattr(self.module("inputs"), self.inputs_class)(files, data)

    def highest_id(self, tokenizer: Any) -> int:
        return max(index for token, index in tokenizer.get_vocab().items() if token not in self.marks)

    def tokenizer(self, files: Path) -> Any:
        """transformers', unless the family's `config` has a `load_tokenizer`."""
        from transformers import AutoTokenizer

        if load := getattr(self.module("config"), "load_tokenizer", None):
            return load(files)
        return AutoTokenizer.from_pretrained(files, trust_remote_code=False)


FAMILIES = {
    "qwen2_vl": Family("qwen2_vl", "Qwen2VLInputs"),
    "qwen2_5_vl": Family("qwen2_5_vl", "Qwen25VLInputs"),
    "qwen3_vl": Family("qwen3_vl", "Qwen3VLInputs"),
    "internvl": Family("internvl", "InternVLInputs", marks=("<video>",)),
    "internvl_chat": Family("internvl", "InternVLInputs", marks=("<video>",)),
    "idefics3": Family("smolvlm", "SmolVLMInputs"),
    "smolvlm": Family("smolvlm", "SmolVLMInputs"),
    "region_captioner": Family("region_captioner", None, task="regions"),
}
#: Any chat model may have a locator: the folder under models/, its tensors' prefix, and their folder in an export.
LOCATOR = "locator"
LOCATOR_FILE = "locator.json"


def family_for_parts(vision: Path) -> Family:
    """The family that assembles a model around this vision encoder."""
    is_sam = read_json(vision / "config.json").get("model_type") == "sam"
    return FAMILIES["region_captioner" if is_sam else "internvl"]


def family_of(files: Path) -> Family:
    if not (files / "config.json").exists():
        raise UserError(f"{files} has no config.json. Give a Hugging Face model folder or a Megatron checkpoint.")
    config = read_json(files / "config.json")
    if quantisation := config.get("quantization_config"):
        raise UserError(
            f"{files} is quantised with {str(quantisation.get('quant_method', 'an unnamed method')).upper()} "
            "(quantization_config in config.json), and cannot be trained or converted. Use the unquantised model."
        )
    if str(config.get("model_type")).endswith("_moe"):
        raise UserError(
            f"{files} is a mixture of experts (model_type {config['model_type']}), which is not supported. "
            "Use one of the family's dense models."
        )
    if config.get("model_type") not in FAMILIES:
        raise UserError(f"{files} has model_type {config.get('model_type')}. Supported: {', '.join(FAMILIES)}.")
    return FAMILIES[config["model_type"]]
