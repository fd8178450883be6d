"""Samples per CPU-second of the loader, against transformers' processor in a torch DataLoader.

    python -m toolkits.benchmarks loader [--model FOLDER] [--workers 1]

Both sides turn JPEG files and one exchange each into batches of four. The CPU time of all processes counts.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.io import decode_image
from transformers import AutoProcessor

from megatron_patch.config.data import DataConfig
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.demo.tiny import write_tiny_model
from megatron_patch.models.qwen2_vl.inputs import Qwen2VLInputs
from megatron_patch.tasks.chat.loading import open_loader

SAMPLES_BY_SIZE = {(640, 480): 192, (1920, 1080): 64, (4000, 3000): 24}
MAX_PIXELS = 1280 * 28 * 28
BATCH_SIZE = 4
QUESTION = "What is happening in this picture?"
ANSWER = "Two cats are asleep on a pink sofa, and there is a remote control beside each of them."
DECODERS: dict[str, Callable[[str], Any]] = {"Pillow": Image.open, "torchvision": decode_image}


def draw_photograph(size: tuple[int, int], seed: int) -> Image.Image:
    """Noise at every scale, which JPEG compresses about as well as a photograph."""
    rng = np.random.default_rng(seed)
    levels = np.full((size[1], size[0], 3), 128.0, dtype=np.float32)
    for scale in (1, 2, 4, 16, 64):
        noise = rng.integers(0, 256, (size[1] // scale, size[0] // scale, 3), dtype=np.uint8)
        layer = np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR), dtype=np.float32)
        levels += (layer - 128) * 0.06 * scale**0.5
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def write_samples(folder: Path, size: tuple[int, int]) -> list[str]:
    folder.mkdir()
    photographs = [str(folder / f"{seed}.jpg") for seed in range(3)]
    for seed, path in enumerate(photographs):
        draw_photograph(size, seed).save(path, quality=90)
    paths = [photographs[number % 3] for number in range(SAMPLES_BY_SIZE[size])]
    turns = [{"role": "user", "content": f"<image>{QUESTION}"}, {"role": "assistant", "content": ANSWER}]
    (folder / "rows.json").write_text(json.dumps([{"messages": turns, "images": [path]} for path in paths]))
    write_dataset([folder / "rows.json"], folder / "shards", workers=0, progress=False)
    return paths


def collate(processor: Any, decode: Callable[[str], Any], paths: list[str]) -> dict[str, torch.Tensor]:
    """The peer is spared the labels and the positions."""
    turns = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": ANSWER},
    ]
    text = processor.apply_chat_template([turns] * len(paths), tokenize=False)
    size = {"shortest_edge": processor.image_processor.size["shortest_edge"], "longest_edge": MAX_PIXELS}
    images = [decode(path) for path in paths]
    return dict(processor(text=text, images=images, size=size, padding=True, return_tensors="pt"))


def cpu_seconds(batches: Iterable[Any]) -> float:
    """Of this process and of the workers, which have ended by the time the iteration has."""
    before = sum(os.times()[:4])
    for _ in batches:
        pass
    return sum(os.times()[:4]) - before


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="a Qwen2-VL folder, with or without weights; default: a tiny one")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    options = parser.parse_args(argv)

    config = DataConfig(shuffle=False, workers=options.workers, max_pixels=MAX_PIXELS)
    ratios: dict[str, list[float]] = {name: [] for name in DECODERS}
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or write_tiny_model(Path(scratch) / "model")
        inputs, processor = Qwen2VLInputs(model, config), AutoProcessor.from_pretrained(model)
        for size, samples in SAMPLES_BY_SIZE.items():
            folder = Path(scratch) / "{}x{}".format(*size)
            paths = write_samples(folder, size)
            ours = open_loader(folder / "shards", inputs, config, split="train", batch_size=BATCH_SIZE, repeat=False)
            loaders: dict[str, Iterable[Any]] = {"ours": ours}
            found = next(iter(ours)).to_transformers()
            for name, decode in DECODERS.items():
                peer = partial(collate, processor, decode)
                for key, expected in peer(paths[:BATCH_SIZE]).items():
                    torch.testing.assert_close(found[key], expected, rtol=0, atol=1e-6)
                loaders[name] = DataLoader(paths, BATCH_SIZE, num_workers=options.workers, collate_fn=peer)

            runs = [{name: cpu_seconds(loader) for name, loader in loaders.items()} for _ in range(options.runs)]
            rates = {name: samples / statistics.median(run[name] for run in runs) for name in loaders}
            for name in DECODERS:
                ratios[name].append(rates["ours"] / rates[name])
            listed = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
            print(f"{folder.name} ({Path(paths[0]).stat().st_size // 1000} kB), samples per CPU-second: {listed}")
    for name, values in ratios.items():
        print(f"{statistics.geometric_mean(values):.2f}x the processor with images from {name} (geometric mean)")
