"""Tiny noisy parts and data for the region task, made once for all its tests."""

import functools
import importlib
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from megatron_patch import api
from megatron_patch.config.parse import parse_config
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.start import open_start
from megatron_patch.regions.demo import tiny_sam, write_language_model, write_sam
from tests.conftest import LAZY_IMPORTS
from tests.support import read_metrics, rewrite_tensors

SIDE = 32
WORDS = ("red", "ball", "on", "the", "left", "dog")
REGION_COUNTS = (1, 2, 5, 3)  #: of each image, so that no two ranks have equally many
BASE = "runtime.device=cpu data.workers=0 data.shuffle=false run.tensorboard=false train.global_batch_size=4"
#: By their names in the original code. `encoder` stands for the folder of one.
VARIANTS = {
    "multitask_v2": "regions.caption_tokens=2 regions.task_tokens=3",
    "multitask": "regions.sam_tokens=input regions.caption_heads=3 regions.caption_tokens=2",
    "sca": "regions.sam_tokens=input regions.caption_heads=3 regions.task_tokens=0",
    "direct_decoding_v2": "regions.direct_decoding=true",
    "direct_decoding": "regions.direct_decoding=true regions.sam_tokens=input regions.task_tokens=0",
    "split_mixer": "regions.mixer=split",
    "roi_pool": "regions.mixer=roi_pool regions.projector=mlp regions.projector_norm=post_norm",
    "roi_pool_pre_norm": "regions.mixer=roi_pool regions.projector_norm=pre_norm",
    "other_encoder": "regions.encoder={encoder}",
}
_ROOT = tempfile.TemporaryDirectory()

for module in (*LAZY_IMPORTS[:3], "megatron_patch.regions.task"):  # or every forked rank would import them
    importlib.import_module(module)


def new_folder():
    return Path(tempfile.mkdtemp(dir=_ROOT.name), "made")


def add_noise(folder):
    """Fresh biases are 0 and norms 1, which would hide a swapped or unreduced one."""
    generator = torch.Generator().manual_seed(1)

    def noisy(value):
        return value + (0.2 if value.ndim == 1 else 0.04) * torch.randn(value.shape, generator=generator)

    rewrite_tensors(folder, lambda tensors: {name: noisy(value) for name, value in tensors.items()})
    return folder


@functools.cache
def sam():
    return add_noise(write_sam(tiny_sam(SIDE, 16, encoder_layers=2), new_folder()))


@functools.cache
def language(kind="gpt2"):
    """GPT-2 has a tied head, biases and learned positions, and Llama none of them."""
    keys = {"config_class": transformers.CONFIG_MAPPING[kind]}
    keys |= {} if kind == "gpt2" else {"intermediate_size": 48, "num_key_value_heads": 2, "pad_token_id": None}
    return add_noise(write_language_model(new_folder(), [" ".join(WORDS)], num_hidden_layers=2, **keys))


@functools.cache
def encoder(kind="Dinov2"):
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    config = getattr(transformers, f"{kind}Config")(image_size=21, patch_size=7, **sizes)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder := new_folder())
    transformers.BitImageProcessor().save_pretrained(folder)
    return add_noise(folder)


def parts(kind="gpt2", variant="multitask_v2"):
    return f"model.vision={sam()} model.language={language(kind)} {VARIANTS[variant].format(encoder=encoder())}"


@functools.cache
def captioner(kind="gpt2", variant="multitask_v2"):
    """An untrained export."""
    write_huggingface(open_start(parse_config(parts(kind, variant).split())), folder := new_folder())
    rewrite_tensors(add_noise(folder), _keep_tokens_apart)
    return folder


def _keep_tokens_apart(tensors):
    """Makes each token attend mostly to itself in a two-way transformer's first self-attention.

    That one has no residual, so random weights average all tokens into nearly one. Later queries and keys then have
    gradients that are small differences of large terms, which fp32 rounds by more than 1e-5, in the reference too.
    """
    for name in tensors:
        if name.startswith("mask_decoder.") and name.endswith("layers.0.self_attn.k_proj.weight"):
            tensors[name] = 2 * tensors[name] + 6 * tensors[name.replace("k_proj", "q_proj")]
    return tensors


def train(run, settings, ranks=1):
    api.train_command(f"data.path={shards()} run.dir={run} {BASE} optimizer.lr=1e-2 {settings}".split(), ranks)
    return read_metrics(run)


@functools.cache
def rows():
    rng, pixels, lines = random.Random(0), np.random.default_rng(0), []
    (folder := new_folder()).mkdir()
    for number, count in enumerate(REGION_COUNTS):
        width, height = [(50, 37), (23, 41)][number % 2]
        Image.fromarray(pixels.integers(0, 256, (height, width, 3), dtype=np.uint8)).save(folder / f"{number}.png")
        regions = [
            {
                "box": [rng.uniform(0, 9), rng.uniform(0, 15), rng.uniform(12, width), rng.uniform(20, height)],
                "phrase": " ".join(rng.choices(WORDS, k=25 if (number, region) == (2, 0) else rng.randint(1, 6))),
            }
            for region in range(count)
        ]
        task = "recognition" if number % 2 else "caption"
        lines.append(json.dumps({"id": number, "image": f"{number}.png", "task": task, "regions": regions}))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    return folder / "rows.jsonl"


@functools.cache
def shards():
    write_dataset([rows()], folder := new_folder(), workers=0, progress=False)
    return folder
