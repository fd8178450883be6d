"""The language models, by the `model_type` in their config.

Each module has `read_shape`, `rules`, `EMBEDDING` and `HEAD`, in the names of the language model on its own.
"""

import re
from typing import Any

from megatron_patch.errors import UserError
from megatron_patch.models.decoders import gpt2, internlm2, llama, phi3, qwen2, qwen3

DECODERS: dict[str, Any] = {
    "qwen2": qwen2,
    "qwen3": qwen3,
    "llama": llama,
    "internlm2": internlm2,
    "phi3": phi3,
    "gpt2": gpt2,
}
_BUFFER = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


def decoder_for(model_type: str | None) -> Any:
    if model_type is None or model_type not in DECODERS:
        raise UserError(f"The language model has model_type {model_type}. Supported: {', '.join(DECODERS)}.")
    return DECODERS[model_type]


def name_in_rules(model_type: str, stored: str) -> str | None:
    """For a tensor in a language model's own files. None for the masks and frequencies that older releases saved."""
    decoder = decoder_for(model_type)
    if _BUFFER.fullmatch(stored):
        return None
    body = decoder.EMBEDDING.partition(".")[0] + "."  # a model that was saved without its head lacks this
    return stored if stored == decoder.HEAD or stored.startswith(body) else body + stored
