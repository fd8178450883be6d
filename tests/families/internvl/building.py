"""Tiny InternVL checkpoints. transformers writes them, and OpenGVLab's names are given here, not by the product."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from megatron_patch.demo.tiny import TINY_EXPERTS, write_random_weights

SMALL = {"norm_type": "layer_norm", "attention_bias": True, "hidden_size": 32, "num_attention_heads": 4}
#: As InternViT-6B, with heads that no even number of ranks divides.
LARGE = {"norm_type": "rms_norm", "use_qk_norm": True, "hidden_size": 40, "num_attention_heads": 5}
TOWERS = {"layer_norm": SMALL, "rms_norm": LARGE}
LANGUAGE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
CLASSES = {
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "llama": "Llama",
    "phi3": "Phi3",
    "internlm2": "InternLM2",
}
TO_ORIGINAL = {
    "vision_tower": "vision_model",
    "cls_token": "class_embedding",
    "position_embeddings": "position_embedding",
    "patch_embeddings.projection": "patch_embedding",
    "encoder.layer.": "encoder.layers.",
    "attention.projection_layer": "attn.proj",
    ".attention.": ".attn.",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "lambda_": "ls",
    "multi_modal_projector.layer_norm": "mlp1.0",
    "multi_modal_projector.linear_1": "mlp1.1",
    "multi_modal_projector.linear_2": "mlp1.3",
}
TO_INTERNLM2 = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}


def write_internvl(folder, family="internvl", tower="layer_norm", language="qwen2", select_layer=-1, **settings):
    """`family` is internvl or internvl_chat. `settings` are keys of the language model."""
    from tests.data.families import SIDE, family_folder

    native = family == "internvl"
    shutil.copytree(family_folder("native" if native else "original"), folder, dirs_exist_ok=True)
    own = json.loads((folder / "config.json").read_bytes())
    tokens = {
        token["content"]: token["id"] for token in json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    }
    runs_as = "llama" if language == "internlm2" else language
    settings = (TINY_EXPERTS if language == "qwen3_moe" else {}) | settings
    # As in the released checkpoints, <video> has no row.
    text = LANGUAGE | {"vocab_size": tokens["<|end|>"] + 1, "model_type": runs_as, **settings}
    vision = {"num_hidden_layers": 3, "intermediate_size": 52, "image_size": [SIDE, SIDE], **TOWERS[tower]}
    config = {
        "architectures": ["InternVLForConditionalGeneration"],
        "model_type": "internvl",
        "image_token_id": tokens["<IMG_CONTEXT>"],
        "image_seq_length": 4,
        "vision_feature_layer": select_layer,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "torch_dtype": text.get("torch_dtype", "float32"),
        "text_config": text,
        "vision_config": vision,
    }
    write_random_weights(folder, config)
    tensors = {released_name(name): value for name, value in load_file(folder / "model.safetensors").items()}
    if not native:
        tensors = original_tensors(tensors, text["num_key_value_heads"] if language == "internlm2" else None)
        config = own | {
            "ps_version": "v2",
            "select_layer": select_layer,
            "vision_config": original_tower(vision),
            "llm_config": text | {"architectures": [f"{CLASSES[language]}ForCausalLM"], "model_type": language},
        }
        config["llm_config"] |= {"bias": False} if language == "internlm2" else {}
        (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def released_name(name):
    return re.sub(r"^language_model\.(?=embed_tokens|layers|norm)", "language_model.model.", name)


def original_tower(vision):
    kept = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "norm_type")
    return {key: vision[key] for key in kept} | {
        "model_type": "intern_vit_6b",
        "image_size": vision["image_size"][0],
        "qkv_bias": vision.get("attention_bias", False),
        "qk_normalization": vision.get("use_qk_norm", False),
    }


def original_tensors(native, internlm2_groups=None):
    tensors = {}
    for name, value in native.items():
        in_language = name.startswith("language_model")
        is_fused = not in_language or internlm2_groups
        if is_fused and re.search(r"\.[kv]_proj", name):
            continue
        if is_fused and "q_proj" in name:
            groups = internlm2_groups if in_language else 1
            parts = [native[name.replace("q_proj", f"{each}_proj")].unflatten(0, (groups, -1)) for each in "qkv"]
            value = torch.cat(parts, dim=1).flatten(0, 1)
            name = name.replace("self_attn.q_proj", "attention.wqkv").replace("q_proj", "qkv")
        for old, new in ((TO_INTERNLM2 if internlm2_groups else {}) if in_language else TO_ORIGINAL).items():
            name = name.replace(old, new)
        tensors[name] = value
    return tensors
