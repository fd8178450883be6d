"""Folders that hold only a released model's config.json: a fixture's, or a fixture's with other sizes typed in."""

import json

_TEXT = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_VISION = ("depth", "hidden_size", "intermediate_size")
_QWEN2, _QWEN25, _QWEN3 = "Qwen2-VL-7B-finetune-AIN", "Qwen2.5-VL-7B-Instruct", "Qwen3-VL-4B-Instruct"
#: The fixture, `_TEXT`, whether the head is tied, and any `_VISION`. They are from memory.
RESIZED = {
    "Qwen2-VL-7B-Instruct": (_QWEN2, (28, 3584, 18944, 28, 4), False, ()),
    "Qwen2-VL-72B-Instruct": (_QWEN2, (80, 8192, 29568, 64, 8), False, ()),
    "Qwen2.5-VL-3B-Instruct": (_QWEN25, (36, 2048, 11008, 16, 2), True, ()),
    "Qwen2.5-VL-32B-Instruct": (_QWEN25, (64, 5120, 27648, 40, 8), False, ()),
    "Qwen2.5-VL-72B-Instruct": (_QWEN25, (80, 8192, 29568, 64, 8), False, ()),
    "Qwen3-VL-2B-Instruct": (_QWEN3, (28, 2048, 6144, 16, 8), True, ()),
    "Qwen3-VL-8B-Instruct": (_QWEN3, (36, 4096, 12288, 32, 8), False, (27, 1152, 4304)),
    "Qwen3-VL-32B-Instruct": (_QWEN3, (64, 5120, 25600, 64, 8), False, (27, 1152, 4304)),
}


def release(fixtures, hub_id, parent):
    """None for a model whose sizes are not known here."""
    name = hub_id.replace("runs/aligned", "Qwen2.5-VL-3B-Instruct").rpartition("/")[2]
    base, text, tied, vision = RESIZED.get(name, (name.replace("A22B-Instruct", "A22B"), (), None, ()))
    if name == "InternVL2-26B":
        config = json.loads((fixtures / "models/InternVL2-2B/config.json").read_text())
        config["llm_config"] |= dict(zip(_TEXT, (48, 6144, 16384, 48, 8), strict=True))
        config["vision_config"] |= dict(zip(_TEXT, (45, 3200, 12800, 25), strict=False))
        config["vision_config"] |= {"norm_type": "rms_norm", "qk_normalization": True, "qkv_bias": False}
    elif name == "InternViT-300M-448px-V2_5":
        config = json.loads((fixtures / "models/InternVL2-2B/config.json").read_text())["vision_config"]
    elif name == "Qwen2.5-1.5B-Instruct":
        config = json.loads((fixtures / "models/InternVL2-1B/config.json").read_text())["llm_config"]
        config |= dict(zip(_TEXT, (28, 1536, 8960, 12, 2), strict=True), tie_word_embeddings=True)
    elif name == "owlvit-base-patch32":
        config = {"model_type": "owlvit"}  # transformers' defaults are its sizes
    elif (file := fixtures / "models" / base / "config.json").exists():
        config = json.loads(file.read_text())
    else:
        return None
    if text:
        config.get("text_config", config).update(zip(_TEXT, text, strict=True), tie_word_embeddings=tied)
        config["tie_word_embeddings"] = tied
        config["vision_config"] |= dict(zip(_VISION, vision, strict=False))
        config["vision_config"]["hidden_size" if base == _QWEN2 else "out_hidden_size"] = text[1]
    (folder := parent / name).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
