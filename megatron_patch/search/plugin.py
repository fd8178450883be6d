"""Registers visual search, as a plugin would."""

from pathlib import Path
from typing import TYPE_CHECKING

from megatron_patch.config.schema import Config, LoraConfig
from megatron_patch.models.attachment import Attachment
from megatron_patch.registry import register_command, register_task
from megatron_patch.search.command import search
from megatron_patch.search.keys import LocatorConfig

if TYPE_CHECKING:
    from megatron_patch.models.common.architecture import Architecture
    from megatron_patch.models.common.mapping import Mapping
    from megatron_patch.models.source import ModelSource


class LocatorAttachment(Attachment):
    name = "locator"
    files = ("locator.json", "search.json")

    def attach(self, source: "ModelSource", config: Config) -> "ModelSource":
        from megatron_patch.search.locator.assembly import attach

        return attach(source, config)

    def extend(self, mapping: "Mapping", architecture: "Architecture", files: Path) -> "Mapping":
        from megatron_patch.search.locator.assembly import extend

        return extend(mapping, architecture, files)

    def lora_defaults(self, keys: LoraConfig, mapping: "Mapping") -> LoraConfig:
        from megatron_patch.search.locator.assembly import lora_defaults

        return lora_defaults(keys, mapping)


register_task(
    "search",
    "megatron_patch.search.task:SearchTask",
    keys=[LocatorConfig],
    attachment=LocatorAttachment(),
    viewer="megatron_patch.search.viewer:SearchViewer",
    demo="megatron_patch.search.demo:run_demo",
)
register_command("search", search)
