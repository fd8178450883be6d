"""Language models: how to read the config of each, and what its tensors are called."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_patch.checkpoint.experts import ExpertLayout
from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import DecoderShape, RotaryScaling
from megatron_patch.models.common.layers import Experts, LayerKind
from megatron_patch.models.common.mapping import HEAD, LayerNames, norm_rules, stack_rules

type RopeAxes = tuple[int, ...] | None  #: for each rotary frequency its position axis; None is the first for all

LLAMA_LAYER = LayerNames(
    input_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_input=("mlp.gate_proj", "mlp.up_proj"),
    mlp_output="mlp.down_proj",
    qk_norms=("self_attn.q_norm", "self_attn.k_norm"),
)
_BUFFER = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


@dataclass(frozen=True)
class LanguageModel:
    """The names are those of the language model on its own. `dataclasses.replace` gives it others."""

    reader: Callable[[Any, bool, RopeAxes], DecoderShape]
    layer_names: LayerNames = LLAMA_LAYER
    embedding: str = "model.embed_tokens.weight"
    layers: str = "model.layers"
    norm: str = "model.norm"
    head: str = HEAD
    position_table: str | None = None
    transposed: bool = False  #: its layers store their matrices as [inputs, outputs]
    expert_layouts: tuple[ExpertLayout, ...] = ("fused",)  #: for `Mapping`

    def read_shape(self, config: Any, *, tied: bool, rope_axes: RopeAxes = None) -> DecoderShape:
        """`config` is transformers' text config."""
        return self.reader(config, tied, rope_axes)

    def rules(self, shape: DecoderShape) -> Iterator[Rule]:
        if self.position_table:
            size = (shape.learned_positions, shape.hidden)
            yield rename("embedding.position_embeddings.weight", self.position_table, size)
        table, padded = (shape.vocab, shape.hidden), (shape.padded_vocab, shape.hidden)
        yield rename("embedding.word_embeddings.weight", self.embedding, table, padded)
        for rule in stack_rules("decoder", self.layers, shape, self.layer_names):
            yield replace(rule, transposed=self.transposed and len(rule.shape) == 2)
        yield from norm_rules("decoder.final_layernorm", self.norm, shape)
        if not shape.tied:
            yield rename("output_layer.weight", self.head, table, padded)

    def name_in_rules(self, stored: str) -> str | None:
        """For a tensor in the model's own files. None for the masks and frequencies that older releases saved."""
        if _BUFFER.fullmatch(stored):
            return None
        body = self.embedding.partition(".")[0] + "."  # a model that was saved without its head lacks this
        return stored if stored == self.head or stored.startswith(body) else body + stored


def refuse(unsupported: dict[str, Any]) -> None:
    """`unsupported` tells, for each setting, whether the config has it."""
    if found := [setting for setting, present in unsupported.items() if present]:
        raise UserError(f"config.json asks for {' and '.join(found)}, which megatron-patch does not support.")


def read_llama_like(
    config: Any, tied: bool, rope_axes: RopeAxes, *, partial_rotary: bool = False, **own: Any
) -> DecoderShape:
    """RMSNorm, a gated MLP and rotary positions, under Llama's config keys. `own` has the shape's other fields."""
    rope = config.rope_parameters
    rotated = rope.get("partial_rotary_factor") or 1.0
    refuse(
        {
            "use_sliding_window": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
            f"attention_dropout={config.attention_dropout}": config.attention_dropout,
            f"hidden_act={config.hidden_act}": config.hidden_act != "silu",
            f"partial_rotary_factor={rotated}": rotated != 1 and not partial_rotary,
        }
    )
    scaling = _read_scaling(config)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope_axes is not None and 2 * len(rope_axes) != head_dim:
        raise UserError(f"mrope_section in config.json adds up to {len(rope_axes)}, not half the head size {head_dim}.")
    return DecoderShape(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        ffn=config.intermediate_size,
        gated=True,
        activation="silu",
        norm="RMSNorm",
        norm_eps=config.rms_norm_eps,
        rope_theta=rope["rope_theta"],
        rope_scaling=scaling,
        vocab=config.vocab_size,
        tied=tied,
        pad_token=config.pad_token_id,
        rope_axes=rope_axes or (0,) * (int(head_dim * rotated) // 2),
        **own,
    )


def _read_scaling(config: Any) -> RotaryScaling:
    rope, longest = config.rope_parameters, config.max_position_embeddings
    refuse({"rope_parameters for each kind of layer": "rope_type" not in rope})
    kind, factor = rope["rope_type"], rope.get("factor")
    if kind == "default":
        return RotaryScaling()
    if kind == "dynamic":
        return RotaryScaling(kind, rope["factor"], longest)
    if kind in ("linear", "llama3", "yarn"):
        return _fixed_scaling(kind, config)
    refuse({f"rotary scaling of type {kind}": kind != "longrope"})
    original = rope["original_max_position_embeddings"]
    if (magnitude := rope.get("attention_factor")) is None:
        magnitude = math.sqrt(1 + math.log(max(factor or longest / original, 1)) / math.log(original))
    short, long = (tuple(map(float, rope[key])) for key in ("short_factor", "long_factor"))
    return RotaryScaling(kind, original_length=original, short=short, long=long, magnitude=magnitude)


def _fixed_scaling(kind: str, config: Any) -> RotaryScaling:
    with suppress(TypeError, ValueError, ArithmeticError):  # transformers only warns of odd values
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config)
        if all(0 < value < math.inf for value in (magnitude, *frequencies.tolist())):
            return RotaryScaling(kind, frequencies=tuple(frequencies.tolist()), magnitude=magnitude)
    raise UserError(
        f"config.json asks for the rotary scaling {config.rope_parameters}, which gives no usable frequencies. "
        "Give numbers above 0, such as a factor of 4.0."
    )


def _read_llama(config: Any, tied: bool, rope_axes: RopeAxes) -> DecoderShape:
    bias = config.attention_bias
    return read_llama_like(config, tied, rope_axes, qkv_bias=bias, output_bias=bias, bias=config.mlp_bias)


def _read_qwen2(config: Any, tied: bool, rope_axes: RopeAxes) -> DecoderShape:
    return read_llama_like(config, tied, rope_axes, qkv_bias=True, bias=False)


def _read_qwen3(config: Any, tied: bool, rope_axes: RopeAxes) -> DecoderShape:
    bias = config.attention_bias
    return read_llama_like(config, tied, rope_axes, qkv_bias=bias, output_bias=bias, bias=False, qk_norm="head")


def _read_qwen3_moe(config: Any, tied: bool, rope_axes: RopeAxes) -> DecoderShape:
    refuse({"use_sliding_window": getattr(config, "sliding_window", None)})
    return with_experts(_read_qwen3(config, tied, rope_axes), config, config.norm_topk_prob)


def with_experts(dense: DecoderShape, config: Any, normalised: bool) -> DecoderShape:
    experts = Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, normalised)
    step = config.decoder_sparse_step
    refuse(
        {
            f"{experts.per_token} of {experts.count} experts for each token": not 0
            < experts.per_token
            <= experts.count,
            f"decoder_sparse_step={step}": step < 1,
        }
    )
    sparse = [layer not in config.mlp_only_layers and (layer + 1) % step == 0 for layer in range(dense.layers)]
    return replace(dense, pattern=tuple(LayerKind(mlp=experts) if each else LayerKind() for each in sparse))


def _read_phi3(config: Any, tied: bool, rope_axes: RopeAxes) -> DecoderShape:
    refuse({f"resid_pdrop={config.resid_pdrop}": config.resid_pdrop})
    return read_llama_like(
        config, tied, rope_axes, partial_rotary=True, qkv_bias=False, bias=False, sliding_window=config.sliding_window
    )


def _read_gpt2(config: Any, tied: bool, rope_axes: RopeAxes) -> DecoderShape:
    """It runs without dropout, whatever its config says: the released ones all ask for some."""
    activation = config.activation_function
    refuse(
        {
            f"activation_function={activation}": activation not in ("gelu", "gelu_new", "gelu_pytorch_tanh"),
            "scale_attn_weights=false": not config.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
            "add_cross_attention": config.add_cross_attention,
            "rotary positions in GPT-2": rope_axes,
        }
    )
    return DecoderShape(
        layers=config.n_layer,
        hidden=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=config.n_embd // config.n_head,
        ffn=config.n_inner or 4 * config.n_embd,
        gated=False,
        activation=activation,
        norm="LayerNorm",
        norm_eps=config.layer_norm_epsilon,
        qkv_bias=True,
        bias=True,
        vocab=config.vocab_size,
        tied=tied,
        pad_token=None,
        rope_axes=(),
        learned_positions=config.n_positions,
    )


#: The keys that mean the same to Llama, with the values that InternLM2 gives them when they are absent.
_INTERNLM2_KEYS = {
    "vocab_size": 103168,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
    "rope_theta": 10000.0,
    "rope_scaling": None,
}


def llama_keys(config: Any) -> dict[str, Any]:
    """The config.json of an InternLM2 as a Llama. `config` is a dict, or has the keys as attributes."""
    read = config.get if isinstance(config, dict) else lambda key, default: getattr(config, key, default)
    keys = {key: copy.deepcopy(read(key, default)) for key, default in _INTERNLM2_KEYS.items()}
    return {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **keys, "attention_bias": read("bias", True)}


def _read_internlm2(config: Any, tied: bool, rope_axes: RopeAxes) -> DecoderShape:
    """It is Llama under other names, and transformers has no class for it."""
    from transformers import LlamaConfig

    return _read_llama(LlamaConfig.from_dict(llama_keys(config)), tied, rope_axes)


LLAMA = LanguageModel(_read_llama)  #: also SmolLM and Yi
QWEN2 = LanguageModel(_read_qwen2)
QWEN3 = LanguageModel(_read_qwen3)
QWEN3_MOE = LanguageModel(_read_qwen3_moe, expert_layouts=("separate", "fused"))
PHI3 = LanguageModel(_read_phi3, replace(LLAMA_LAYER, qkv=("self_attn.qkv_proj",), mlp_input=("mlp.gate_up_proj",)))
INTERNLM2 = LanguageModel(
    _read_internlm2,
    LayerNames(
        input_norm="attention_norm",
        qkv=("attention.wqkv",),
        attention_output="attention.wo",
        mlp_norm="ffn_norm",
        mlp_input=("feed_forward.w1", "feed_forward.w3"),
        mlp_output="feed_forward.w2",
        grouped_qkv=True,
    ),
    embedding="model.tok_embeddings.weight",
    head="output.weight",
)
GPT2 = LanguageModel(
    _read_gpt2,
    LayerNames(
        input_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_output="attn.c_proj",
        mlp_norm="ln_2",
        mlp_input=("mlp.c_fc",),
        mlp_output="mlp.c_proj",
    ),
    embedding="transformer.wte.weight",
    layers="transformer.h",
    norm="transformer.ln_f",
    position_table="transformer.wpe.weight",
    transposed=True,
)
#: By the `model_type` in their config.
DECODERS = {
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_moe": QWEN3_MOE,
    "llama": LLAMA,
    "internlm2": INTERNLM2,
    "phi3": PHI3,
    "gpt2": GPT2,
}


def decoder_for(model_type: str | None) -> LanguageModel:
    if model_type == "gpt_oss":
        raise UserError(
            "The language model is GPT-OSS (model_type gpt_oss), whose attention and experts are not supported. "
            "Use a model over Qwen3's experts, such as the one of size 30B-A3B."
        )
    if model_type is None or model_type not in DECODERS:
        raise UserError(f"The language model has model_type {model_type}. Supported: {', '.join(DECODERS)}.")
    return DECODERS[model_type]
