"""Qwen3.5: Qwen3-VL's tower and inputs, without DeepStack, around a decoder that is mostly Gated DeltaNet."""

import copy
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from megatron_patch.config.data import DataConfig
from megatron_patch.families.qwen3_vl.family import Qwen3VL
from megatron_patch.models.common.architecture import Architecture, DecoderShape
from megatron_patch.models.common.hybrid import DeltaNet, ExpertsWithShared, GatedAttention
from megatron_patch.models.common.layers import DenseMLP, LayerKind, Sublayer
from megatron_patch.models.decoders import LLAMA_LAYER, LanguageModel, RopeAxes, read_llama_like, refuse

if TYPE_CHECKING:
    from megatron_patch.models.inputs import ChatInputs

_DENSE = DenseMLP()


def _read_decoder(config: Any, tied: bool, _: RopeAxes, mlp: Sublayer = _DENSE) -> DecoderShape:
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    linear = DeltaNet(
        keys, values, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
    )
    mixers = {"linear_attention": linear, "full_attention": GatedAttention()}
    gate = getattr(config, "output_gate_type", None) or "silu"
    refuse(
        {
            **{f"layers of the type {name}": name not in mixers for name in config.layer_types},
            f"{values} value heads for {keys} key heads in linear attention": keys < 1 or values % keys,
            f"output_gate_type={gate}": gate not in ("silu", "swish"),
        }
    )
    biases = {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias, "bias": False}
    shape = read_llama_like(config, tied, None, partial_rotary=True, qk_norm="head", zero_centred=True, **biases)
    # The axes take turns, as in Qwen3-VL, but only over the channels that turn.
    sections = config.rope_parameters.get("mrope_section", [11, 11, 10])
    axes = tuple(n % 3 if n < 3 * sections[n % 3] else 0 for n in range(len(shape.rope_axes)))
    return replace(shape, rope_axes=axes, pattern=tuple(LayerKind(mixers[name], mlp) for name in config.layer_types))


def _read_mixture(config: Any, tied: bool, axes: RopeAxes) -> DecoderShape:
    count, chosen = config.num_experts, config.num_experts_per_tok
    refuse({f"{chosen} of {count} experts for each token": not 0 < chosen <= count})
    config = copy.copy(config)
    config.intermediate_size = config.shared_expert_intermediate_size
    experts = ExpertsWithShared(count, chosen, config.moe_intermediate_size, normalised=True)
    return _read_decoder(config, tied, axes, experts)


class Qwen35(Qwen3VL):
    language = LanguageModel(_read_decoder)
    carried: ClassVar = {"mtp.": "mtp_num_hidden_layers"}  # multi-token prediction, for servers' speculative decoding
    tokenizer_class = "Qwen3_5Tokenizer"  # the files name Qwen2's, which splits words at combining marks

    def read_architecture(self, config: Any) -> Architecture:
        config = copy.deepcopy(config)
        config.vision_config.deepstack_visual_indexes = []  # transformers ignores the key, and may leave it out
        return super().read_architecture(config)

    def build_inputs(self, files: Path, data: DataConfig) -> "ChatInputs":
        from megatron_patch.families.qwen3_5.inputs import Qwen35Inputs

        return Qwen35Inputs(files, data)

    def keep_first_layers(self, config: Any, layers: int) -> None:
        """The decoder keeps more, if it takes more to have a layer of each type."""
        text, vision = config.text_config, config.vision_config
        needed = 1 + max(map(text.layer_types.index, text.layer_types))
        text.layer_types = text.layer_types[: max(layers, needed)]
        text.num_hidden_layers, vision.depth = len(text.layer_types), min(layers, vision.depth)

    def as_reference(self, model: Any) -> AbstractContextManager[Any]:
        from megatron_patch.families.qwen3_5.reference import exact_delta_rule

        return exact_delta_rule(model)


class Qwen35Moe(Qwen35):
    language = LanguageModel(
        _read_mixture,
        replace(
            LLAMA_LAYER,
            mlp_input=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
            mlp_output="mlp.shared_expert.down_proj",
        ),
        expert_layouts=("fused", "separate"),
    )
