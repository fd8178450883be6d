"""What a family of models provides. Loaders import a family, so its module leaves Megatron to `build_tower`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from megatron_patch.config.data import DataConfig
from megatron_patch.config.keys import Keys
from megatron_patch.config.schema import Config, ModelConfig, refuse_keys
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.serving import Serving, Videos
from megatron_patch.registry import FAMILIES, REFUSED_TYPES, resolved

if TYPE_CHECKING:
    import torch

    from megatron_patch.models.common.architecture import Architecture
    from megatron_patch.models.common.mapping import Mapping
    from megatron_patch.models.common.tower import Tower
    from megatron_patch.models.inputs import ChatInputs
    from megatron_patch.models.locate import Location
    from megatron_patch.models.source import ModelSource
    from megatron_patch.runtime.groups import Groups


class OwnReference(Protocol):
    """How `verify` runs transformers on a format that it cannot read."""

    def load(
        self, source: "ModelSource", names: list[str], read: Callable[[str], "torch.Tensor"], dtype: "torch.dtype"
    ) -> Any:
        """transformers' model, from the stored tensors with these names."""

    def as_stored(self, name: str, config: Any, values: dict[str, "torch.Tensor"]) -> "torch.Tensor":
        """One stored tensor, from `values` under the names of transformers' parameters."""

    def processor(self, files: Path, inputs: Any) -> Any:
        """In place of AutoProcessor's."""


class Family(ABC):
    """A chat family defines the first four methods. `files` is a folder with config.json and the tokenizer."""

    task: ClassVar[str] = "chat"  #: its models train on this task, and on those that extend it
    marks: ClassVar[tuple[str, ...]] = ()  #: tokens that are replaced before the model sees them, and so need no row
    #: The keys of config.json that set how inputs are prepared. An adapter has no config.json, so it stores them apart.
    input_settings: ClassVar[tuple[str, ...]] = ()
    #: The prefix of stored tensors that never run or train, and reach every export byte for byte -> the key of
    #: config.json that announces them, which is 0 without any. A model may lack them.
    carried: ClassVar[dict[str, str]] = {}
    #: Where transformers picks it by config.json, whatever the tokenizer's own files name.
    tokenizer_class: ClassVar[str | None] = None
    vision_types: ClassVar[tuple[str, ...]] = ()  #: the `model_type`s of `model.vision` that `assemble` takes
    vision_hint: ClassVar[str] = ""  #: those in words

    def __init__(self, model_type: str) -> None:
        self.model_type = model_type

    @abstractmethod
    def read_architecture(self, config: Any) -> "Architecture":
        """The sizes, from what `read_config` gave. Raises UserError for a setting that is not supported."""

    @abstractmethod
    def build_mapping(self, architecture: Any) -> "Mapping":
        """One table of every tensor, for import and export alike."""

    def build_tower(self, architecture: Any, groups: "Groups", inputs: "ChatInputs", config: Config) -> "Tower":
        """The vision tower with its projector, with values still to be loaded."""
        raise UserError(f"The family {self.model_type} cannot train: it defines neither build_tower nor build_stage.")

    @abstractmethod
    def build_inputs(self, files: Path, data: DataConfig) -> "ChatInputs":
        """The tokenizer, the template, and the way from media to patches."""

    def read_config(self, files: Path) -> Any:
        """It needs the attributes `tie_word_embeddings` and `dtype`."""
        return read_transformers_config(files)

    def tokenizer(self, files: Path) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(files, trust_remote_code=False)

    def keep_first_layers(self, config: Any, layers: int) -> None:
        """Cuts the tower and the decoder in place, for `verify --layers`."""
        for stack in (config.text_config, config.vision_config):
            stack.num_hidden_layers = min(layers, stack.num_hidden_layers)

    def build_stage(
        self, architecture: Any, groups: "Groups", chunk: int, inputs: "ChatInputs", config: Config
    ) -> "torch.nn.Module":
        """One pipeline stage. `chunk` counts this rank's virtual stages."""
        from megatron_patch.models.common.decoder import VisionLanguageModel

        return VisionLanguageModel(
            architecture.decoder, groups, chunk, lambda: self.build_tower(architecture, groups, inputs, config)
        )

    def assemble(self, config: Config) -> "ModelSource":
        """A new model from `model.vision`, which is one of `vision_types`, and `model.language`.

        For an estimate, `model.init` is "random", and no weights should be fetched.
        """
        raise UserError(f"The family {self.model_type} builds no model from parts. Give a whole one as model.path.")

    def fresh_parts(self, keys: ModelConfig) -> list[str]:
        """Those that `assemble` drew at random. They train in full beside an adapter."""
        return []

    def change(self, source: "ModelSource", keys: ModelConfig) -> "ModelSource":
        """Applies the family's own `model.*` keys before a run. Returns `source` itself if nothing changes."""
        return source

    def check_takes_template(self, files: Path) -> None:
        """Refuses `model.chat_template` for a model that would not follow it."""
        if self.task != "chat":
            raise UserError(f"model.chat_template has no effect on a model for the {self.task} task. Remove the key.")

    def merge_stored_adapter(self, location: "Location") -> "ModelSource | None":
        """For a folder in which another trainer left its LoRA unmerged. None for any other."""
        return None

    def reformat(self, source: "ModelSource", name: str, in_memory: bool) -> "ModelSource":
        """The same model in the format "transformers" or "original"."""
        if name != "transformers":
            raise UserError(f"--format {name} does not apply: this family has only transformers' format.")
        return source

    def for_export(self, source: "ModelSource") -> "ModelSource":
        """Any change that servers need, or `source` itself. One that keeps its adapter then also exports its base."""
        return source

    def serving(self, files: Path, videos: Videos) -> Serving:
        """What servers must be told for the export that `files` describe."""
        return Serving()

    def adapt(self, model: Any) -> Any:
        """transformers' model, made to run what it otherwise cannot."""
        return model

    def as_reference(self, model: Any) -> AbstractContextManager[Any]:
        """Within it, transformers' model is exact enough for `verify`."""
        return nullcontext()

    def own_reference(self, config: Any) -> OwnReference | None:
        return None

    def inputs(self, files: Path, data: DataConfig) -> "ChatInputs":
        self.refuse_foreign_keys(data.added)
        inputs = self.build_inputs(files, data)
        needed = ("media_marks", "placeholder_ids", "control_ids", "pixel_mean", "pixel_std", "patch_format")
        if unset := [name for name in needed if not hasattr(inputs, name)]:
            raise UserError(f"{type(inputs).__name__} does not set {', '.join(unset)}. See docs/extending.md.")
        inputs.follow(data)
        return inputs

    def refuse_foreign_keys(self, added: dict[str, Any]) -> None:
        own = FAMILIES[self.model_type].keys
        others: list[type[Keys]] = [group for entry in FAMILIES.values() for group in entry.keys if group not in own]
        refuse_keys(added, others, f"a {self.model_type} model")

    def highest_id(self, tokenizer: Any) -> int:
        return max(index for token, index in tokenizer.get_vocab().items() if token not in self.marks)


def read_transformers_config(files: Path) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(files, trust_remote_code=False)
    except Exception as error:  # its validators raise many types
        raise UserError(f"transformers cannot read {files / 'config.json'}: {error}") from None


def family_of(files: Path) -> Family:
    if not (files / "config.json").exists():
        raise UserError(f"{files} has no config.json. Give a Hugging Face model folder or a Megatron checkpoint.")
    config = read_json(files / "config.json")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES and model_type in REFUSED_TYPES:
        raise UserError(f"{files} has model_type {model_type}, which is not supported: {REFUSED_TYPES[model_type]}")
    _refuse_quantised(files, config)
    if model_type.endswith("_moe") and model_type not in FAMILIES:
        raise UserError(
            f"{files} is a mixture of experts (model_type {model_type}), which is not supported. "
            "Those of Qwen3-VL and Qwen3.5 are, and InternVL's over Qwen3."
        )
    FAMILIES.require(model_type, f"{files} has model_type")
    return _family(model_type)


def _refuse_quantised(files: Path, config: dict[str, Any]) -> None:
    if not (quantisation := config.get("quantization_config")):
        return
    method, remedy = str(quantisation.get("quant_method", "an unnamed method")).upper(), "the unquantised model"
    if method == "FP8":
        named = re.findall(r"([^/]+)-FP8\b", str(files).replace("--", "/"), re.IGNORECASE)  # also in the hub's cache
        remedy = f"the bf16 release, {named[-1] if named else 'which has the same name without -FP8'}"
    raise UserError(
        f"{files} is quantised with {method} (quantization_config in config.json), and cannot be trained or "
        f"converted. Use {remedy}."
    )


def family_for_parts(vision: Path) -> Family:
    """The family that assembles a model around this vision encoder."""
    kind, hints = read_json(vision / "config.json").get("model_type"), []
    for family in map(_family, FAMILIES):
        if kind in family.vision_types:
            return family
        if family.vision_hint and family.vision_hint not in hints:
            hints.append(family.vision_hint)
    raise UserError(f"model.vision has model_type {kind}. Give {', or '.join(hints)}.")


@cache
def _family(model_type: str) -> Family:
    family_class: type[Family] = resolved(FAMILIES[model_type].family)
    if missing := sorted(family_class.__abstractmethods__):
        raise UserError(f"The family {model_type} lacks {' and '.join(missing)}. Define that in its class.")
    return family_class(model_type)
