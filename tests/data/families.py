"""Each family's config, tokenizer and processor files, without weights. The tokenizers have one token per byte."""

import json
import shutil
from functools import cache

from transformers import AutoConfig, AutoTokenizer

from megatron_patch.config.parse import build_config
from megatron_patch.demo.tiny import CHAT_TEMPLATE
from megatron_patch.models.family import family_of
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from tests.data.samples import tiny_folder
from tests.families.smolvlm.building import write_smolvlm

SIDE = 56  # of an InternVL tile, which then has four tokens
UNTILED = {"dynamic_image_size": False}
INTERNVL_TOKENS = "<img> </img> <IMG_CONTEXT> <ref> </ref> <box> </box> <|system|> <|user|> <|assistant|> <|end|>"
#: Writes what the template of the released checkpoints in transformers' format does.
NATIVE_TEMPLATE = CHAT_TEMPLATE.replace(
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>",
    "{{ '<IMG_CONTEXT>' if part.type == 'image' else '<video>' }}\n",
)


def patch(folder, patches):
    """File name -> its text, or JSON keys to set."""
    for name, keys in patches.items():
        stored = json.loads((folder / name).read_bytes()) if name.endswith("json") and (folder / name).exists() else {}
        (folder / name).write_text(keys if isinstance(keys, str) else json.dumps(stored | keys))
    return folder


@cache
def family_folder(name):
    """Shared, so copy it before changing it."""
    folder = tiny_folder().with_name(name)
    if name == "smolvlm":
        return write_smolvlm(folder, side=96, patch=16)
    shutil.copytree(tiny_folder(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    if name in ("original", "native"):
        return _as_internvl(folder, native=name == "native")
    stored = json.loads((folder / "config.json").read_bytes())
    config = AutoConfig.for_model(name, **{key: value for key, value in stored.items() if key.endswith("token_id")})
    config.save_pretrained(folder)
    if name == "qwen3_vl":
        common = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        image = common | {"min_pixels": 64 * 64, "processor_class": "Qwen3VLProcessor"}
        video = common | {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}
        video["video_processor_type"] = "Qwen3VLVideoProcessor"
        patch(folder, {"preprocessor_config.json": image, "video_preprocessor_config.json": video})
    return folder


def _as_internvl(folder, native):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*INTERNVL_TOKENS.split(), *["<video>"] * native], special_tokens=True)
    shutil.rmtree(folder)
    tokenizer.save_pretrained(folder)
    if not native:
        tiling = {"dynamic_image_size": True, "use_thumbnail": True, "min_dynamic_patch": 1, "max_dynamic_patch": 12}
        config = {"model_type": "internvl_chat", "template": "Hermes-2", "vision_config": {"image_size": SIDE}}
        return patch(folder, {"config.json": config | tiling})
    context = tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>")
    AutoConfig.for_model("internvl", vision_config={"image_size": SIDE}, image_token_id=context).save_pretrained(folder)
    names = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    picture = {"size": {"height": SIDE, "width": SIDE}, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.2] * 3}
    files = {
        "tokenizer_config.json": {f"{name}_token": token for name, token in names.items()},
        "preprocessor_config.json": picture | {"image_processor_type": "GotOcr2ImageProcessor"},
        "video_preprocessor_config.json": picture | {"video_processor_type": "InternVLVideoProcessor"},
        "processor_config.json": {"processor_class": "InternVLProcessor", "image_seq_length": 4},
        "chat_template.jinja": NATIVE_TEMPLATE,
    }
    return patch(folder, files)


def inputs_of(folder, **keys):
    return family_of(folder).inputs(folder, build_config({f"data.{name}": value for name, value in keys.items()}).data)


@cache
def family(name, **keys):
    """Its inputs and their encoder."""
    inputs = inputs_of(family_folder(name), **keys)
    return inputs, ChatTaskEncoder(inputs, keys.get("seq_length", 4096))
