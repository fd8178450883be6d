"""The InternLM2 language model. It is Llama under other names, and transformers has no class for it."""

import copy
from collections.abc import Iterator
from typing import Any

from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.models.common.architecture import DecoderShape
from megatron_patch.models.common.mapping import LayerNames
from megatron_patch.models.decoders import llama
from megatron_patch.models.decoders.tensors import decoder_rules

EMBEDDING, HEAD = "model.tok_embeddings.weight", "output.weight"
LAYER_NAMES = LayerNames(
    input_norm="attention_norm",
    qkv=("attention.wqkv",),
    attention_output="attention.wo",
    mlp_norm="ffn_norm",
    mlp_input=("feed_forward.w1", "feed_forward.w3"),
    mlp_output="feed_forward.w2",
    grouped_qkv=True,
)
#: The keys that mean the same to Llama, with the values that InternLM2 gives them when they are absent.
SHARED_KEYS = {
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
    """The config.json of the same model as a Llama. `config` is a dict, or has the keys as attributes."""
    read = config.get if isinstance(config, dict) else lambda key, default: getattr(config, key, default)
    keys = {key: copy.deepcopy(read(key, default)) for key, default in SHARED_KEYS.items()}
    return {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **keys, "attention_bias": read("bias", True)}


def read_shape(config: Any, *, tied: bool, rope_axes: tuple[int, ...] | None = None) -> DecoderShape:
    from transformers import LlamaConfig

    return llama.read_shape(LlamaConfig.from_dict(llama_keys(config)), tied=tied, rope_axes=rope_axes)


def rules(shape: DecoderShape) -> Iterator[Rule]:
    return decoder_rules(shape, LAYER_NAMES, embedding=EMBEDDING, head=HEAD)
