"""`python tiny_llava.py FOLDER` writes a tiny random LLaVA, to try `verify` on. Its biases and norms are noisy."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers


def write_llava(folder: Path, **settings: Any) -> Path:
    """Its tokenizer is Llama's, with one token for each character."""
    tokens = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=[], add_bos_token=True)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<image>"]})
    sizes = {"intermediate_size": 40, "num_attention_heads": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **sizes, hidden_size=24, num_hidden_layers=3, image_size=16, patch_size=4
        ),
        text_config=transformers.LlamaConfig(
            **sizes, hidden_size=32, num_hidden_layers=2, num_key_value_heads=2, vocab_size=len(tokenizer)
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config)
    for weight in model.parameters():
        weight.data += (0.2 if weight.ndim == 1 else 0.04) * torch.randn_like(weight)
    model.save_pretrained(folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
        chat_template=Path(__file__).with_name("llava_template.jinja").read_text(),
    ).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    write_llava(Path(sys.argv[1]))
