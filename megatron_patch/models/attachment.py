"""A module that a task adds to a model. Plugins import this before `--help`, so it imports nothing heavy."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_patch.config.schema import Config, LoraConfig
from megatron_patch.registry import attachments

if TYPE_CHECKING:
    from megatron_patch.models.common.architecture import Architecture
    from megatron_patch.models.common.mapping import Mapping
    from megatron_patch.models.source import ModelSource


class Attachment(ABC):
    #: The module's attribute in its stage, and so the start of its tensors' names. An export holds those tensors in a
    #: folder of this name, where transformers and servers do not meet them.
    name: str
    #: What describes it beside config.json. They travel with the model, and the first shows that a model has one.
    files: tuple[str, ...]

    @abstractmethod
    def attach(self, source: "ModelSource", config: Config) -> "ModelSource":
        """The model with a new module, and with the first of its `files`."""

    @abstractmethod
    def extend(self, mapping: "Mapping", architecture: "Architecture", files: Path) -> "Mapping":
        """The family's mapping, with rules for the module's tensors."""

    def lora_defaults(self, keys: LoraConfig, mapping: "Mapping") -> LoraConfig:
        """For a model that has no adapter yet."""
        return keys


def attachment_in(files: Path) -> Attachment | None:
    return next((each for each in attachments() if (files / each.files[0]).is_file()), None)
