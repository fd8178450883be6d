"""The smallest models that train. Their patches are small too, since a patch embedding would outweigh the rest."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.released.sources import WORDS

WIDTH, PATCH = 12, 4
LAYERS = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "qwen2_vl": {"embed_dim": 8, "mlp_ratio": 2, "hidden_size": WIDTH},
    "qwen2_5_vl": {
        "hidden_size": 8,
        "intermediate_size": 12,
        "out_hidden_size": WIDTH,
        "window_size": 4 * PATCH,
        "fullatt_block_indexes": [],
        "tokens_per_second": 2,
    },
    "qwen3_vl": {
        "hidden_size": 8,
        "intermediate_size": 12,
        "out_hidden_size": WIDTH,
        "num_position_embeddings": 9,
        "deepstack_visual_indexes": [0],
    },
}
TEXT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\n' + turn.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_qwen(folder, family, tied):
    from megatron_patch.demo.tiny import write_tiny_model

    rope = {"type": "mrope", "mrope_section": [1, 1, 1]}
    keys = {"rope_scaling": rope}
    if family == "qwen3_vl":
        rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [2, 1, 1]}
        keys = {"rope_scaling": rope, "head_dim": 8}
    tower = {"depth": 1, "num_heads": 2, "patch_size": PATCH, **TOWERS[family]}
    write_tiny_model(
        folder, family, **LAYERS, **keys, num_key_value_heads=2, tie_word_embeddings=tied, vision_config=tower
    )
    least, most = (2 * PATCH) ** 2, 64 * 64
    for file in folder.glob("*preprocessor_config.json"):
        settings = json.loads(file.read_text()) | {"patch_size": PATCH}
        if "size" in settings:
            settings["size"] = {"shortest_edge": least, "longest_edge": most}
        else:
            settings |= {"min_pixels": least, "max_pixels": most}
        file.write_text(json.dumps(settings))
    _add_noise(folder)


def write_dino(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 2}
    _write_random(transformers.Dinov2Model, transformers.Dinov2Config(**sizes, image_size=16, patch_size=PATCH), folder)


def write_llama(folder, tokenizer_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.chat_template = TEXT_TEMPLATE
    tokenizer.save_pretrained(folder)
    ends = {"bos_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(
        **LAYERS, **ends, num_key_value_heads=1, vocab_size=len(tokenizer), tie_word_embeddings=True
    )
    _write_random(transformers.LlamaForCausalLM, config, folder)


def write_captioner_parts(sam, gpt2):
    from megatron_patch.regions.demo import tiny_sam, write_language_model, write_sam

    _add_noise(write_sam(tiny_sam(side=24, width=8, encoder_layers=1), sam))
    _add_noise(write_language_model(gpt2, [" ".join(WORDS)], hidden_size=8))


def _write_random(model_class, config, folder):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    _add_noise(folder)


def _add_noise(folder):
    """A fresh model gives every sample nearly the same loss, which would hide a wrong one."""
    generator, file = torch.Generator().manual_seed(1), folder / "model.safetensors"
    noisy = {name: each + 0.2 * torch.randn(each.shape, generator=generator) for name, each in load_file(file).items()}
    save_file(noisy, file, metadata={"format": "pt"})
