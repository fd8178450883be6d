"""Tiny SmolVLM checkpoints in the released files' form, and the released ones."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

from megatron_patch.checkpoint.hub import fetch
from megatron_patch.demo.tiny import write_random_weights
from megatron_patch.errors import UserError

RELEASES = {"idefics3": "HuggingFaceTB/SmolVLM-256M-Instruct", "smolvlm": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"}
TEMPLATE = DEFAULT_CHAT_TEMPLATE.replace("{% elif line['type'] == 'video' %}{{ '<video>' }}", "")  # as released
TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<fake_token_around_image>", "<image>", "<end_of_utterance>"),
]


def released(family, weights=False):
    try:
        return fetch(RELEASES[family], weights=weights)
    except UserError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def write_smolvlm(folder, family="smolvlm", side=24, patch=4, scale=3, **settings):
    """A tile has 6 x 6 patches and, by default, four tokens. `settings` are keys of the language model."""
    folder.mkdir(parents=True, exist_ok=True)
    ids, prefix = _write_tokenizer(folder), {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
    text = {
        "model_type": "llama",
        "vocab_size": max(ids.values()) + 2,
        "hidden_size": 72,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "pad_token_id": ids["<|im_end|>"],
        "tie_word_embeddings": False,
    } | settings
    tower = {"hidden_size": 48, "intermediate_size": 52, "num_hidden_layers": 2, "num_attention_heads": 6}
    config = {
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "model_type": family,
        "image_token_id": ids["<image>"],
        "pad_token_id": 128002,
        "scale_factor": scale,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "torch_dtype": text.get("torch_dtype", "float32"),
        "vocab_size": text["vocab_size"],
        "text_config": text,
        "vision_config": tower | {"image_size": side, "patch_size": patch},
    }
    write_random_weights(folder, config)
    processor = {
        "image_processor_type": f"{prefix}ImageProcessor",
        "processor_class": f"{prefix}Processor",
        "max_image_size": {"longest_edge": side},
        "size": {"longest_edge": 3 * side},
    }
    if family == "smolvlm":
        processor["video_sampling"] = {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": side}}
    files = {
        "preprocessor_config.json": processor,
        "processor_config.json": {"processor_class": f"{prefix}Processor", "image_seq_len": (6 // scale) ** 2},
        "chat_template.json": {"chat_template": TEMPLATE},
        "generation_config.json": {"eos_token_id": ids["<end_of_utterance>"], "pad_token_id": ids["<|im_end|>"]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _write_tokenizer(folder):
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(TOKENS)
    named = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    return {token: backend.token_to_id(token) for token in TOKENS}
