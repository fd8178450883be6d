"""SmolVLM's sizes and tensors. It is released under the names that it has in memory."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_patch.checkpoint.mapping import rename
from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.models.common.architecture import Architecture, TowerShape
from megatron_patch.models.common.mapping import LayerNames, Mapping, norm_rules, stack_rules
from megatron_patch.models.decoders import LLAMA, refuse
from megatron_patch.models.family import Family

if TYPE_CHECKING:
    from megatron_patch.models.common.tower import Tower
    from megatron_patch.models.inputs import ChatInputs
    from megatron_patch.runtime.groups import Groups


@dataclass(frozen=True, kw_only=True)
class SiglipShape(TowerShape):
    side: int  #: of a tile, in patches

    @property
    def projector_weights(self) -> int:
        return self.merged_hidden * self.out_hidden


VISION, TEXT = "model.vision_model", "model.text_model"
EMBEDDING = f"{TEXT}.embed_tokens.weight"
CONNECTOR = "model.connector.modality_projection.proj.weight"
TOWER_LAYER = LayerNames(
    input_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_input=("mlp.fc1",),
    mlp_output="mlp.fc2",
)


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
        tower = SiglipShape(
            layers=vision.num_hidden_layers,
            hidden=vision.hidden_size,
            heads=vision.num_attention_heads,
            kv_heads=vision.num_attention_heads,
            head_dim=vision.hidden_size // vision.num_attention_heads,
            ffn=vision.intermediate_size,
            gated=False,
            activation=vision.hidden_act,
            norm="LayerNorm",
            norm_eps=vision.layer_norm_eps,
            qkv_bias=True,
            bias=True,
            channels=vision.num_channels,
            patch=vision.patch_size,
            temporal_patch=1,
            merge=config.scale_factor,
            out_hidden=text.hidden_size,
            side=side,
        )
        return Architecture(LLAMA.read_shape(text, tied=config.tie_word_embeddings), tower)

    def build_mapping(self, architecture: Architecture) -> Mapping:
        tower, embeddings = architecture.tower, f"{VISION}.embeddings"
        assert isinstance(tower, SiglipShape)
        kernel = (tower.hidden, tower.channels, tower.patch, tower.patch)
        language = replace(LLAMA, embedding=EMBEDDING, layers=f"{TEXT}.layers", norm=f"{TEXT}.norm")
        rules = [
            rename("tower.patch_embedding.weight", f"{embeddings}.patch_embedding.weight", kernel),
            rename("tower.patch_embedding.bias", f"{embeddings}.patch_embedding.bias", (tower.hidden,)),
            rename("tower.positions", f"{embeddings}.position_embedding.weight", (tower.side**2, tower.hidden)),
            *stack_rules("tower.blocks", f"{VISION}.encoder.layers", tower, TOWER_LAYER),
            *norm_rules("tower.blocks.final_layernorm", f"{VISION}.post_layernorm", tower),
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
