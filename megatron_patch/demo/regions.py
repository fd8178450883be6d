"""Region captioning from end to end, with the commands that a user would type."""

import json
from pathlib import Path

import torch

from megatron_patch.demo.regions_models import teach_masks, tiny_sam, write_language_model, write_sam
from megatron_patch.demo.regions_scenes import SIDE, draw_scenes, write_scenes
from megatron_patch.demo.steps import Demo

TRAINING_SCENES, HELD_OUT_SCENES = 2000, 100
SAM_WIDTH, SAM_STEPS = 48, 500
SETTINGS = (
    "model.unfreeze=[language_model]",  # it is random, where a real one would stay frozen
    "regions.mixer_layers=1",
    "regions.task_tokens=1",
    "train.steps=600",
    "train.global_batch_size=16",
    "train.micro_batch_size=8",
    "optimizer.lr=3e-3",
    "data.workers=0",
)


def run_demo(out: Path | None) -> None:
    demo = Demo(out)
    out = demo.out

    print(f"Drawing {TRAINING_SCENES} training and {HELD_OUT_SCENES} held-out scenes, each with three shapes.")
    scenes = draw_scenes(TRAINING_SCENES, seed=0)
    training = write_scenes(out / "data", "train", scenes)
    held_out = write_scenes(out / "data", "held_out", draw_scenes(HELD_OUT_SCENES, seed=1))
    print("Teaching a tiny SAM to segment them. It sees no words, and stays frozen from here on.", flush=True)
    torch.set_num_threads(1)  # its tensors are too small to share out
    teach_masks(sam := tiny_sam(SIDE, SAM_WIDTH, encoder_layers=1), scenes, SAM_STEPS)
    phrases = [shape.phrase for scene in scenes for shape in scene.shapes]
    language = write_language_model(out / "language", phrases)

    demo.run("shard", training, "--out", out / "shards", "--val-fraction", "0.02")
    parts = (f"model.vision={write_sam(sam, out / 'sam')}", f"model.language={language}")
    demo.train(*parts, f"data.path={out / 'shards'}", *SETTINGS)
    demo.run("caption", out / "run/hf", held_out, "--out", out / "captions", "--pictures", "4")

    (results,) = (out / "captions").glob("infer-*.json")
    by_image: dict[str, list[tuple[str, str]]] = {}
    for entry in json.loads(results.read_bytes()):
        by_image.setdefault(entry["metadata"]["metadata_image_id"], []).append((entry["caption"], *entry["references"]))
    for image, pairs in list(by_image.items())[:2]:
        print(*(f"  scene {image}: {text:<16} (truth: {truth})" for text, truth in pairs), sep="\n")
    # The control judges each shape by what the model said when it was given the next shape's box.
    accuracy, control_accuracy = (_accuracy(list(by_image.values()), shift) for shift in (0, 1))
    demo.report(
        accuracy, control_accuracy, "Given another region of the same image", regions=sum(map(len, by_image.values()))
    )


def _accuracy(scenes: list[list[tuple[str, str]]], shift: int) -> float:
    right = [pairs[(at + shift) % len(pairs)][0] == truth for pairs in scenes for at, (_, truth) in enumerate(pairs)]
    return sum(right) / len(right)
