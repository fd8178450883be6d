"""SmolVLM's sizes and tensors. It is released under the names that it has in memory."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.checkpoint.mapping import rename
from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.models.common.architecture import Architecture, ViTShape
from megatron_patch.models.common.mapping import Mapping, ViTNames, prefixed, vit_rules
from megatron_patch.models.decoders import LLAMA, refuse
from megatron_patch.models.family import Family

if TYPE_CHECKING:
    from megatron_patch.models.common.tower import Tower
    from megatron_patch.models.inputs import ChatInputs
    from megatron_patch.runtime.groups import Groups


class SiglipShape(ViTShape):
    @property
    def projector_weights(self) -> int:
        return self.merged_hidden * self.out_hidden


VISION, TEXT = "model.vision_model", "model.text_model"
EMBEDDING = f"{TEXT}.embed_tokens.weight"
CONNECTOR = "model.connector.modality_projection.proj.weight"


class SmolVLM(Family):
    def read_architecture(self, config: Any) -> Architecture:
        text, vision = config.text_config, config.vision_config
        refuse(
            {
                f"a language model of type {text.model_type}": text.model_type != "llama",
                f"a tower with hidden_act={vision.hidden_act}": vision.hidden_act not in ("gelu", "gelu_pytorch_tanh"),
                f"a tower with attention_dropout={vision.attention_dropout}": vision.attention_dropout,
            }
        )
        side = vision.image_size // vision.patch_size
        refuse({f"scale_factor={config.scale_factor} for tiles of {side} patches a side": side % config.scale_factor})
        tower = SiglipShape.from_config(
            vision, side=side, merge=config.scale_factor, out_hidden=text.hidden_size, final_norm=True
        )
        return Architecture(LLAMA.read_shape(text, tied=config.tie_word_embeddings), tower)

    def build_mapping(self, architecture: Architecture) -> Mapping:
        tower = architecture.tower
        assert isinstance(tower, SiglipShape)
        language = replace(LLAMA, embedding=EMBEDDING, layers=f"{TEXT}.layers", norm=f"{TEXT}.norm")
        rules = [
            *prefixed(vit_rules(tower, ViTNames()), f"{VISION}."),
            rename("tower.projector.linear.weight", CONNECTOR, (tower.out_hidden, tower.merged_hidden)),
            *language.rules(architecture.decoder),
        ]
        return Mapping(rules, EMBEDDING, usual_name=str)

    def build_tower(self, architecture: Any, groups: "Groups", inputs: "ChatInputs", config: Config) -> "Tower":
        from megatron_patch.families.smolvlm.vision import Siglip

        return Siglip(architecture.tower, groups, inputs.pixel_mean, inputs.pixel_std)

    def build_inputs(self, files: Path, data: DataConfig) -> "ChatInputs":
        from megatron_patch.families.smolvlm.inputs import SmolVLMInputs

        return SmolVLMInputs(files, data)
