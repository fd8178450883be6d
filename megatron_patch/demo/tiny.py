"""Tiny random checkpoints, in the file layout of the released ones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText

from megatron_patch.files import write_json

SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "object_ref_start", "object_ref_end", "box_start", "box_end"),
        *("quad_start", "quad_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"
    "{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CLASS_PREFIXES = {
    "qwen2_vl": "Qwen2VL",
    "qwen2_5_vl": "Qwen2_5_VL",
    "qwen3_vl": "Qwen3VL",
    "qwen3_vl_moe": "Qwen3VLMoe",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5Moe",
}
TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
TINY_HYBRID: dict[str, Any] = {
    "num_hidden_layers": 4,  # the last has attention, and the others DeltaNet
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "head_dim": 24,
    "partial_rotary_factor": 0.5,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [3, 2, 1]},
}
#: Qwen3-VL reads these only at the top of config.json, and all else in its `text_config`.
OUTER_KEYS = ("architectures", "model_type", "vision_config")


def tiny_sizes(family: str) -> dict[str, Any]:
    """The keys of a flat config.json that make a model small."""
    if family == "qwen3_5_moe":
        sizes: dict[str, Any] = tiny_sizes("qwen3_5") | TINY_EXPERTS | {"shared_expert_intermediate_size": 40}
        return {key: value for key, value in sizes.items() if key != "intermediate_size"}
    if family.endswith("_moe"):
        return tiny_sizes(family.removesuffix("_moe")) | TINY_EXPERTS
    if family == "qwen3_5":
        sizes = tiny_sizes("qwen3_vl") | TINY_HYBRID
        return sizes | {"vision_config": sizes["vision_config"] | {"depth": 2, "deepstack_visual_indexes": []}}
    towers: dict[str, dict[str, Any]] = {
        "qwen2_vl": {"embed_dim": 64, "mlp_ratio": 2, "hidden_size": 64},
        "qwen2_5_vl": {
            "hidden_size": 64,
            "intermediate_size": 107,  # odd, since tensor parallelism does not divide the released width either
            "out_hidden_size": 64,
            "window_size": 56,
            "fullatt_block_indexes": [1],
            "tokens_per_second": 2,
        },
        "qwen3_vl": {
            "depth": 3,
            "hidden_size": 32,
            "intermediate_size": 56,
            "out_hidden_size": 64,
            "num_position_embeddings": 25,
            "deepstack_visual_indexes": [0, 1],
        },
    }
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "vision_config": {"depth": 2, "num_heads": 4, **towers[family]},
    }
    if family == "qwen3_vl":  # as in the released models, the heads together are wider than the layer
        rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 3, 3]}
        sizes |= {"head_dim": 24, "rope_scaling": rope}
    return sizes


def write_tiny_model(
    folder: Path, family: str = "qwen2_vl", *, corpus: Iterable[str] = (), seed: int = 0, **settings: Any
) -> Path:
    """Writes a whole checkpoint. The tokenizer has the bytes and the words of `corpus`; `settings` are config keys."""
    folder.mkdir(parents=True, exist_ok=True)
    thinks = family.startswith("qwen3_5")
    template = Path(__file__).with_name("thinking.jinja").read_text() if thinks else CHAT_TEMPLATE
    ids = _write_tokenizer(folder, corpus, template, thinks)
    prefix = CLASS_PREFIXES[family]
    config = {
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "model_type": family,
        "vocab_size": max(ids.values()) + 2,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "bos_token_id": ids["<|endoftext|>"],
        "eos_token_id": ids["<|im_end|>"],
        "vision_start_token_id": ids["<|vision_start|>"],
        "vision_end_token_id": ids["<|vision_end|>"],
        "image_token_id": ids["<|image_pad|>"],
        "video_token_id": ids["<|video_pad|>"],
        **tiny_sizes(family),
        **settings,
    }
    processor = {
        "min_pixels": 56 * 56,
        "max_pixels": 448 * 448,
        "patch_size": 14,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": f"{prefix}Processor",
    }
    if family.startswith("qwen3"):
        config, processor = _nested(config), _write_qwen3_video_processor(folder, processor)
    generation = {"eos_token_id": ids["<|im_end|>"], "pad_token_id": ids["<|endoftext|>"]}
    write_random_weights(folder, config, seed)
    write_json(folder / "preprocessor_config.json", processor)
    write_json(folder / "chat_template.json", {"chat_template": template})
    write_json(folder / "generation_config.json", generation)
    return folder


def write_random_weights(folder: Path, config: dict[str, Any], seed: int = 0) -> None:
    """Writes `config` as it is, and the weights that transformers draws for it."""
    write_json(folder / "config.json", config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)
    write_json(folder / "config.json", config)  # save_pretrained rewrote it in a form that transformers 4 misreads


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    media_tokens = [key for key in flat if key.startswith(("image_", "video_", "vision_"))]
    outer = {key: flat[key] for key in (*OUTER_KEYS, *media_tokens)}
    text = {key: value for key, value in flat.items() if key not in outer}
    return outer | {key: flat[key] for key in ("tie_word_embeddings", "torch_dtype")} | {"text_config": text}


def _write_qwen3_video_processor(folder: Path, qwen2: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings for images."""
    shared = {key: qwen2[key] for key in ("temporal_patch_size", "merge_size")} | {
        "processor_class": "Qwen3VLProcessor"
    }
    shared |= {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    video = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}, "video_processor_type": "Qwen3VLVideoProcessor"}
    write_json(folder / "video_preprocessor_config.json", shared | video)
    size = {"shortest_edge": 64 * 64, "longest_edge": 512 * 512}
    return shared | {"size": size, "image_processor_type": "Qwen2VLImageProcessor"}


def _write_tokenizer(folder: Path, corpus: Iterable[str], template: str, thinks: bool) -> dict[str, int]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.model.save(str(folder))
    if thinks:  # Qwen3.5's tokenizer reads only this file
        tokenizer.save(str(folder / "tokenizer.json"))
    added = [*SPECIAL_TOKENS, "<think>", "</think>"] if thinks else SPECIAL_TOKENS
    ids = {token: tokenizer.get_vocab_size() + offset for offset, token in enumerate(added)}
    flags = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {
            str(index): {"content": token, **flags, "special": token in SPECIAL_TOKENS} for token, index in ids.items()
        },
        "additional_special_tokens": SPECIAL_TOKENS[1:],
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
        "chat_template": template,
    }
    write_json(folder / "tokenizer_config.json", settings)
    return ids
