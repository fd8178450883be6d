"""SmolVLM's sizes, from transformers' config."""

from dataclasses import dataclass
from typing import Any

from megatron_patch.models.common.architecture import Architecture, TowerShape
from megatron_patch.models.decoders import LLAMA, refuse


@dataclass(frozen=True, kw_only=True)
class SiglipShape(TowerShape):
    side: int  #: of a tile, in patches

    @property
    def projector_weights(self) -> int:
        return self.merged_hidden * self.out_hidden


def read_architecture(config: Any) -> Architecture:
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


def keep_first_layers(config: Any, layers: int) -> None:
    for stack in (config.text_config, config.vision_config):
        stack.num_hidden_layers = min(layers, stack.num_hidden_layers)
