"""InternVL. What only some commands need is imported by the method that they call."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config, ModelConfig
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.config import read_architecture, read_config, used_layers
from megatron_patch.families.internvl.keys import InternVLKeys
from megatron_patch.families.internvl.mapping import build_mapping
from megatron_patch.families.internvl.tokenizer import load_tokenizer
from megatron_patch.models.family import Family, OwnReference
from megatron_patch.models.locate import Location
from megatron_patch.models.serving import Serving, Videos

if TYPE_CHECKING:
    from megatron_patch.models.common.tower import Tower
    from megatron_patch.models.inputs import ChatInputs
    from megatron_patch.models.source import ModelSource
    from megatron_patch.runtime.groups import Groups


class InternVL(Family):
    marks = ("<video>",)
    input_settings = (
        "template",
        "dynamic_image_size",
        "min_dynamic_patch",
        "max_dynamic_patch",
        "use_thumbnail",
        "pad2square",
    )
    vision_types = ("intern_vit_6b", "internvl_vision", "dinov2")
    vision_hint = "an InternViT or a DINOv2 without registers for a chat model"

    read_config = staticmethod(read_config)
    read_architecture = staticmethod(read_architecture)
    build_mapping = staticmethod(build_mapping)

    def build_tower(self, architecture: Any, groups: "Groups", inputs: "ChatInputs", config: Config) -> "Tower":
        from megatron_patch.families.internvl.vision import InternViT

        drop_path = architecture.last_drop_path(InternVLKeys.of(config).drop_path or 0.0)
        return InternViT(architecture.tower, groups, inputs.pixel_mean, inputs.pixel_std, drop_path)

    def build_inputs(self, files: Path, data: DataConfig) -> "ChatInputs":
        from megatron_patch.families.internvl.inputs import InternVLInputs

        return InternVLInputs(files, data)

    def tokenizer(self, files: Path) -> Any:
        return load_tokenizer(files)

    def keep_first_layers(self, config: Any, layers: int) -> None:
        text, vision = config.text_config, config.vision_config
        text.num_hidden_layers = min(layers, text.num_hidden_layers)
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
        config.vision_feature_layer = min(layers, used_layers(config))
        vision.num_hidden_layers = min(layers, vision.num_hidden_layers)

    def assemble(self, config: Config) -> "ModelSource":
        from megatron_patch.families.internvl.assembly import assemble

        return assemble(config)

    def fresh_parts(self, keys: ModelConfig) -> list[str]:
        return [] if InternVLKeys.of(keys).projector else ["projector"]

    def change(self, source: "ModelSource", keys: ModelConfig) -> "ModelSource":
        from megatron_patch.families.internvl.changes import change

        return change(source, InternVLKeys.of(keys))

    def check_takes_template(self, files: Path) -> None:
        if self.model_type == "internvl_chat":
            raise UserError(
                "OpenGVLab's format can only name a style, so it cannot hold model.chat_template. "
                "Set data.conversation_style instead, or first run `convert --format transformers`."
            )

    def merge_stored_adapter(self, location: Location) -> "ModelSource | None":
        from megatron_patch.families.internvl.changes import open_merged

        return open_merged(location)

    def reformat(self, source: "ModelSource", name: str, in_memory: bool) -> "ModelSource":
        from megatron_patch.families.internvl.formats import reformat

        return reformat(source, name, in_memory)

    def for_export(self, source: "ModelSource") -> "ModelSource":
        from megatron_patch.families.internvl.serving import for_servers

        return for_servers(source)

    def serving(self, files: Path, videos: Videos) -> Serving:
        from megatron_patch.families.internvl.serving import serving

        return serving(files, videos)

    def adapt(self, model: Any) -> Any:
        from megatron_patch.families.internvl.formats import adapt

        return adapt(model)

    def own_reference(self, config: Any) -> OwnReference | None:
        from megatron_patch.families.internvl import reference

        return reference if config.original_language else None
