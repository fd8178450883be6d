"""What the decoders of Llama's kind share: RMSNorm, a gated MLP and rotary positions, under the same config keys."""

import math
from contextlib import suppress
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import DecoderShape, RotaryScaling


def refuse(unsupported: dict[str, Any]) -> None:
    """`unsupported` tells, for each setting, whether the config has it."""
    if found := [setting for setting, present in unsupported.items() if present]:
        raise UserError(f"config.json asks for {' and '.join(found)}, which megatron-patch does not support.")


def read_llama_like(
    config: Any, tied: bool, rope_axes: tuple[int, ...] | None, *, partial_rotary: bool = False, **own: Any
) -> DecoderShape:
    """`config` is transformers' text config. Without `rope_axes`, the first axis turns every frequency."""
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
