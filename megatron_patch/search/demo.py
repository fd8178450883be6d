"""Guided search from end to end, with the commands that a user would type."""

import itertools
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image

from megatron_patch.data.record import Corners
from megatron_patch.demo.steps import Demo
from megatron_patch.demo.tiny import tiny_sizes, write_tiny_model
from megatron_patch.files import write_text
from megatron_patch.inference.metrics import iou
from megatron_patch.search import demo_data as dialogues
from megatron_patch.search.demo_data import COLOURS, PATCH, Scene, draw_scenes, towel_name, write_instances
from megatron_patch.search.locator.shape import TOKEN
from megatron_patch.search.searching.algorithm import SearchResult, search
from megatron_patch.search.searching.locating import LocatorModel, load_locator
from megatron_patch.search.searching.settings import SearchSettings

TRAINING_SCENES, HELD_OUT_SCENES, VIEWS = 600, 60, 40
#: From afar any towel may be the striped one, and gets a confidence near 0.4. That must not count as found.
SEARCH = SearchSettings(smallest_side=PATCH, confidence_low=0.5)
BOTH_RUNS = (f"data.max_pixels={PATCH**2}", "data.workers=0", "optimizer.lr=2e-3")
READING = (
    "train.steps=150",
    "train.global_batch_size=16",
    "train.micro_batch_size=16",
    "model.freeze=[tower]",
    f'model.new_tokens=["{TOKEN}"]',
)
LOCATING = (
    "train.task=search",
    "train.steps=700",
    "train.global_batch_size=24",
    "train.micro_batch_size=12",
    "model.unfreeze=[tower,projector]",
    "optimizer.rates.decoder=1e-4",  # its adapter's, so that it keeps what it has just learnt
    "locator.query_size=32",
    "locator.heat_width=64",  # at 32 its maps often ignore which place was named
    "locator.heat_heads=4",
    "locator.mask_side=32",
    "locator.names_per_image=6",
    "locator.zooms=[1,2,4,4]",
    "locator.focal_weight=1",
    "data.balance=false",
    "run.save_every=0",
)
BLEND = """\
__module__: megatron.energon
__class__: MetadatasetV2
splits:
  train:
    blend:
      - {path: instances, weight: 2}
      - {path: dialogues, weight: 1}
"""


def run_demo(out: Path | None) -> None:
    demo = Demo(out)
    data, shards = demo.out / "data", demo.out / "shards"
    print(f"Drawing {TRAINING_SCENES} training and {HELD_OUT_SCENES} held-out scenes, and a tiny random Qwen2-VL.")
    held_out = write_inputs(demo.out)

    chat = (f"model.path={demo.out / 'model'}", f"data.path={data / 'reading.jsonl'}", f"run.dir={demo.out / 'chat'}")
    demo.run("train", *chat, *BOTH_RUNS, *READING, "runtime.device=cpu")
    demo.run("shard", data / "instances.json", "--out", shards / "instances")
    demo.run("shard", data / "context.jsonl", "--out", shards / "dialogues")
    write_text(shards / "blend.yaml", BLEND)
    demo.train(f"model.path={demo.out / 'chat/hf'}", f"data.path={shards / 'blend.yaml'}", *BOTH_RUNS, *LOCATING)
    export, first = demo.out / "run/hf", held_out[0]
    demo.run("search", export, first.image, "--object", towel_name(first.colour), "--out", demo.out / "search")

    print(f"\nSearching each held-out scene for one towel, {PATCH} x {PATCH} pixels at a time.")
    torch.set_num_threads(1)  # its tensors are too small to share out
    accuracy, control_accuracy, more = score(export, held_out)
    print(f"It visits {more['patches_with_cues']} patches with its cues, and {more['patches_without_cues']} without.")
    demo.report(accuracy, control_accuracy, "Without the search, looking at as many patches at random", **more)


def write_inputs(out: Path) -> list[Scene]:
    """The data and the random model. Returns the held-out scenes."""
    data = out / "data"
    training = draw_scenes(data / "train", TRAINING_SCENES, seed=0)
    write_instances(data / "instances.json", training)
    views = dialogues.draw_views(data / "views", training[:VIEWS], seed=0)
    dialogues.write_dialogues(data / "context.jsonl", dialogues.CONTEXT, views)
    dialogues.write_dialogues(data / "reading.jsonl", dialogues.READING + dialogues.CONTEXT, views)
    tower = tiny_sizes("qwen2_vl")["vision_config"] | {"depth": 1, "initializer_range": 0.05}
    write_tiny_model(out / "model", "qwen2_vl", corpus=dialogues.CORPUS, initializer_range=0.1, vision_config=tower)
    SEARCH.write(out / "model")  # exports carry it, and `search` reads it
    return draw_scenes(data / "held_out", HELD_OUT_SCENES, seed=1)


def score(export: Path, scenes: list[Scene]) -> tuple[float, float, dict[str, Any]]:
    model = load_locator(str(export), torch.float32, torch.device("cpu"))
    other = dict(zip(COLOURS, [*COLOURS][1:] + [*COLOURS][:1], strict=True))
    guided, blind, misnamed, at_random, rng = [], [], [], [], random.Random(0)
    for scene in scenes:
        with Image.open(scene.image) as image:
            name = towel_name(scene.colour)
            guided.append(search(image, name, model.locate, model.ask, SEARCH))
            blind.append(search(image, name, model.locate, model.ask, replace(SEARCH, cues="none")))
            at_random.append(_look_at_random(model, image, name, guided[-1].visited, rng))
            wrong = towel_name(other[scene.colour])
            misnamed.append(search(image, wrong, model.locate, model.ask, replace(SEARCH, cues="none")))

    def accuracy(results: list[SearchResult]) -> float:
        return fmean(each.success and _hits(each.box, scene) for each, scene in zip(results, scenes, strict=True))

    control = fmean(_hits(box, scene) for box, scene in zip(at_random, scenes, strict=True))
    more = {
        "targets": len(scenes),
        "patches_with_cues": round(fmean(result.visited for result in guided), 1),
        "patches_without_cues": round(fmean(result.visited for result in blind), 1),
        "accuracy_without_cues": accuracy(blind),
        "accuracy_given_another_name": accuracy(misnamed),
    }
    return accuracy(guided), control, more


def _look_at_random(
    model: LocatorModel, image: Image.Image, name: str, looks: int, rng: random.Random
) -> Corners | None:
    """The most confident box in that many patches, each near enough for the stripes to show."""
    corners = list(itertools.product(range(0, image.width, PATCH), range(0, image.height, PATCH)))
    found = []
    for x, y in rng.sample(corners, min(looks, len(corners))):
        (look,) = search(image.crop((x, y, x + PATCH, y + PATCH)), name, model.locate, model.ask, SEARCH).steps
        if look.best:
            left, top, right, bottom = look.best.box
            found.append((look.best.confidence, (x + left, y + top, x + right, y + bottom)))
    return max(found)[1] if found else None


def _hits(box: Corners | None, scene: Scene) -> bool:
    x, y, width, height = scene.target
    return box is not None and iou(box, (x, y, x + width, y + height)) > 0.5
