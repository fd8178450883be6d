"""Tiny locators, their data, and the loss written out a second time."""

import itertools
import json
import random
import re

import numpy as np
import torch
import transformers
from PIL import Image

from megatron_patch.config.parse import parse_config
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.start import open_start
from megatron_patch.region_data.masks import encode_mask
from tests.support import rewrite_tensors

SMALL = ["train.task=search", "locator.heat_width=16", "locator.heat_heads=2"]
WEIGHTS = {"bce": 2.0, "dice": 0.5, "focal": 0.1 * 2, "l1": 0.1 * 5, "giou": 0.1 * 2}


def write_owl(folder):
    layers = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.OwlViTConfig(
        text_config=layers | {"hidden_size": 12, "vocab_size": 8, "bos_token_id": 6, "eos_token_id": 7},
        vision_config=layers | {"image_size": 48, "patch_size": 16},
        projection_dim=12,
    )
    model = transformers.OwlViTForObjectDetection(config)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float(name.endswith("norm.weight")), 0.2, generator=generator)
    model.save_pretrained(folder)
    return folder


def write_locator(base, folder, *settings):
    """A model with an untrained locator. Noise stands in for training, since new heads hold zeros and ones."""
    write_huggingface(open_start(parse_config([f"model.path={base}", "lora.rank=0", *SMALL, *settings])), folder)
    generator = torch.Generator().manual_seed(2)

    def noisy(name, value):
        # Attention that is nearly uniform would leave its queries and keys with gradients near the rounding error.
        spread = 0.15 if re.search(r"token_to_image\.[qk]_proj", name) else 0.05
        return value + spread * torch.randn(value.shape, generator=generator)

    if not any("encoder" in setting for setting in settings):
        rewrite_tensors(folder / "locator", lambda tensors: {name: noisy(name, each) for name, each in tensors.items()})
    return folder


def write_search_shards(folder):
    """In order: 3 boxes with polygons and 1 with an RLE, a referring expression, 2 boxes without masks, and four
    dialogues, of which the last three have no image. Three of the rows come again as the validation split."""
    rng = np.random.default_rng(0)
    for name, shape in {"a": (56, 112), "b": (112, 84), "c": (70, 60)}.items():
        Image.fromarray(rng.integers(0, 256, (*shape, 3), dtype=np.uint8)).save(folder / f"{name}.png")
    blob = np.zeros((56, 112), dtype=bool)
    blob[30:50, 70:100] = rng.random((20, 30)) < 0.8

    def triangle(x, y, side):
        return {"box": [x, y, x + side, y + side], "mask": [[x, y, x + side, y, x, y + side]]}

    cups = [triangle(*place) | {"phrase": "Cup"} for place in [(2, 3, 20), (40, 20, 30), (90, 5, 12)]]
    hat = {"box": [70, 30, 100, 50], "phrase": "hat", "mask": {"size": [56, 112], "counts": encode_mask(blob).rle}}
    men = [{"box": box, "phrase": "two men"} for box in ([1, 2, 30, 60], [28, 10, 55, 66])]
    regions = [
        {"image": "a.png", "phrasing": "instances", "regions": [*cups, hat], "absent": ["dog"]},
        {"image": "b.png", "phrasing": "expressions", "regions": [triangle(10, 30, 60) | {"phrase": "the left one"}]},
        {"image": "c.png", "phrasing": "grounding", "regions": men},
    ]
    chats = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in [("<image>Where?", "Near."), ("Hi", "Hello"), ("And [LOC]?", "A [LOC]."), ("?", "No")]
    ]
    chats[0]["images"] = ["c.png"]
    rows = [*regions, *chats, *(row | {"split": "val"} for row in regions)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_dataset([folder / "rows.jsonl"], folder / "shards", workers=0, progress=False)
    return folder / "shards"


def encode_record(encoder, record, members):
    """One sample for each question."""
    return [encoder.add_pixels(piece, members) for piece in encoder.tokenize(record.id, record, random.Random(0))]


def encode(encoder, dataset, indices):
    return [each for n in indices for each in encode_record(encoder, dataset.record(n)[1], dataset.members(n))]


def assert_near(actual, expected, name=""):
    """To 1e-5 of the expected tensor's own largest entry."""
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape, name
    assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max(), name


def giou(a, b):
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = ((x - w / 2, y - h / 2, x + w / 2, y + h / 2) for x, y, w, h in (a, b))
    both = max(min(ax1, bx1) - max(ax0, bx0), 0) * max(min(ay1, by1) - max(ay0, by0), 0)
    either = a[2] * a[3] + b[2] * b[3] - both
    hull = (max(ax1, bx1) - min(ax0, bx0)) * (max(ay1, by1) - min(ay0, by0))
    return both / either - (hull - either) / hull


def cheapest_cells(probabilities, predicted, wanted):
    """For each wanted box its cell, by trying every assignment."""
    costs = [
        [
            2 * (0.25 * (1 - p) ** 2 * -np.log(p) - 0.75 * p**2 * -np.log(1 - p))
            + 5 * np.abs(np.subtract(ours, theirs)).sum()
            - 2 * giou(ours, theirs)
            for p, ours in zip(probabilities.tolist(), predicted.tolist(), strict=True)
        ]
        for theirs in wanted.tolist()
    ]
    choices = itertools.permutations(range(len(predicted)), len(wanted))
    return min(choices, key=lambda cells: sum(row[cell] for row, cell in zip(costs, cells, strict=True)))


def mean_terms(predictions, targets):
    """Each term's mean over a global batch, from its formula, in float64."""
    values = {name: [] for name in WEIGHTS}
    for prediction, target in zip(predictions, targets, strict=True):
        p, predicted = prediction.logits.double().sigmoid(), prediction.boxes.double()
        if target.boxes is not None:
            cells = cheapest_cells(p, predicted, target.boxes)
            hit, miss = 0.25 * (1 - p) ** 2 * -p.log(), 0.75 * p**2 * -(1 - p).log()
            values["focal"].append(sum(hit[cell] if cell in cells else miss[cell] for cell in range(len(p))))
            for cell, box in zip(cells, target.boxes.double(), strict=True):
                values["l1"].append((predicted[cell] - box).abs().sum())
                values["giou"].append(1 - giou(predicted[cell], box))
        if target.mask:
            t = target.mask.pixels(torch.device("cpu")).double()
            heat = torch.nn.functional.interpolate(prediction.heat.double()[None, None], t.shape, mode="bilinear")
            p = heat[0, 0].sigmoid()
            values["bce"].append(-(t * p.log() + (1 - t) * (1 - p).log()).mean())
            if t.any():
                values["dice"].append(1 - (2 * (p * t).sum() + 1e-3) / (p.sum() + t.sum() + 1e-3))
    return {name: sum(each) / len(each) for name, each in values.items()}
