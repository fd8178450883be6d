"""The models and the rows that the step benchmark runs."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save

from megatron_patch.data.record import ImageEntry, Record, Slot, Turn
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import EncodedSample


def _qwen25(width: int, layers: int, heads: int, ffn: int, tower: int, depth: int, tower_ffn: int) -> dict[str, Any]:
    """Qwen2.5-VL-3B's vocabulary, tied head, head sizes and windows, at another width and depth."""
    return {
        "vocab_size": 151936,
        "tie_word_embeddings": True,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(1, heads // 8),
        "intermediate_size": ffn,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {
            "hidden_size": tower,
            "depth": depth,
            "num_heads": tower // 80,
            "intermediate_size": tower_ffn,
            "out_hidden_size": width,
            "window_size": 112,
            "fullatt_block_indexes": list(range(min(7, depth - 1), depth, 8)),
            "tokens_per_second": 2,
        },
    }


def _qwen3_experts(width: int, layers: int, heads: int, ffn: int, tower: int, depth: int) -> dict[str, Any]:
    """Qwen3-VL-30B-A3B's 128 experts, of which a token takes 8, and its heads' size."""
    return {
        "vocab_size": 151936 * width // 2048 * layers // 48,  # so that the head keeps its share of the work
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(1, heads // 8),
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": ffn,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
        "vision_config": {
            "hidden_size": tower,
            "depth": depth,
            "num_heads": tower // 72,
            "intermediate_size": tower * 15 // 4,
            "out_hidden_size": width,
            "num_position_embeddings": 2304,
            "deepstack_visual_indexes": [0],
        },
    }


def _qwen35(width: int, layers: int, tower: int, depth: int) -> dict[str, Any]:
    """Qwen3.5-0.8B's proportions, tied head and head sizes."""
    return {
        "vocab_size": 248320 * width // 1024 * layers // 24,  # so that the head keeps its share of the work
        "tie_word_embeddings": True,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "intermediate_size": width * 7 // 2,
        "num_attention_heads": width // 128,
        "num_key_value_heads": width // 512,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), width // 64),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
        "vision_config": {
            "hidden_size": tower,
            "depth": depth,
            "num_heads": tower // 64,
            "intermediate_size": 4 * tower,
            "out_hidden_size": width,
        },
    }


SIZES = {
    "small": _qwen25(512, 4, 4, 2752, 320, 4, 855),
    "wide": _qwen25(2048, 2, 16, 11008, 1280, 2, 3420),  # the 3B model's widths
    "3b": _qwen25(2048, 36, 16, 11008, 1280, 32, 3420),
    "experts": _qwen3_experts(512, 4, 8, 192, 288, 2),  # a quarter of the 30B model's widths
    "experts-wide": _qwen3_experts(2048, 4, 32, 768, 1152, 2),
    "deltanet": _qwen35(512, 4, 384, 2),  # half of the 0.8B model's widths, and a sixth of its depths
    "deltanet-wide": _qwen35(1024, 4, 768, 2),
}
#: Image height and width, prompt tokens and answer tokens. Rows are taken in turn.
MIXED_ROWS = [
    (448, 448, 24, 96),
    (224, 308, 40, 12),
    (0, 0, 120, 160),
    (644, 476, 16, 48),
    (336, 336, 32, 8),
    (280, 504, 20, 128),
    (168, 224, 64, 32),
    (476, 364, 12, 64),
]
LONG_ROWS = [(224, 224, 16, 2048)]


def family_of(size: str) -> str:
    if size.startswith("deltanet"):
        return "qwen3_5"
    return "qwen3_vl_moe" if "num_experts" in SIZES[size] else "qwen2_5_vl"


def write_model(folder: Path, size: str, precision: str, device: str = "cpu") -> Path:
    transformers.logging.disable_progress_bar()
    dtype = "bfloat16" if precision == "bf16" else "float32"
    with torch.device(device):
        write_tiny_model(folder, family_of(size), torch_dtype=dtype, **SIZES[size])
    if size.startswith("deltanet"):
        # As they are drawn, the states decay at once into denormal numbers, which would slow only transformers down.
        tensors = load_file(file := folder / "model.safetensors")
        slower = {name: value - 6 for name, value in tensors.items() if name.endswith(".dt_bias")}
        file.write_bytes(save(tensors | slower, {"format": "pt"}))
    return folder


def make_samples(encoder: ChatTaskEncoder, rows: list[tuple[int, int, int, int]], count: int) -> list[EncodedSample]:
    """The tokenizer has a token per letter, so the lengths are exact. An answer's end token is its last."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    samples = []
    for number in range(count):
        height, width, *lengths = rows[number % len(rows)]
        prompt, answer = ("".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=length)) for length in lengths)
        images = (ImageEntry("image", width, height),) if height else ()
        turns = (Turn("user", (*[Slot("image")] * len(images), prompt)), Turn("assistant", (answer[1:],)))
        (piece,) = encoder.tokenize(str(number), Record(str(number), "benchmark", number, "chat", turns, images), rng)
        pixels = torch.randint(256, (3, height, width), dtype=torch.uint8, generator=generator)
        samples.append(encoder.add_pixels(piece, {"image": pixels}))
    return samples
