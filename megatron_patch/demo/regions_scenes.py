"""Scenes that can be drawn offline: three shapes in different colours, each with a box, a mask and a phrase."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from megatron_patch.demo.shapes import COLOURS, CORNERS

SIDE = 64
SHAPES = ("square", "ring", "triangle")
SHAPES_PER_SCENE = 3


@dataclass(frozen=True)
class Shape:
    box: tuple[int, int, int, int]
    phrase: str
    mask: np.ndarray  #: bool [SIDE, SIDE]


@dataclass(frozen=True)
class Scene:
    image: Image.Image
    shapes: list[Shape]


def draw_scenes(count: int, seed: int) -> list[Scene]:
    rng = random.Random(seed)
    return [_draw_scene(rng) for _ in range(count)]


def write_scenes(folder: Path, name: str, scenes: list[Scene]) -> Path:
    """Writes `name.jsonl` and a picture for each row."""
    (folder / name).mkdir(parents=True)
    rows = []
    for number, scene in enumerate(scenes):
        scene.image.save(folder / (image := f"{name}/{number:04}.png"))
        regions = [{"box": shape.box, "phrase": shape.phrase} for shape in scene.shapes]
        rows.append(json.dumps({"id": number, "image": image, "regions": regions}) + "\n")
    (path := folder / f"{name}.jsonl").write_text("".join(rows), encoding="utf-8")
    return path


def _draw_scene(rng: random.Random) -> Scene:
    image, half, shapes = Image.new("RGB", (SIDE, SIDE), (rng.randint(10, 40),) * 3), SIDE // 2, []
    corners, colours = (rng.sample(list(choices), SHAPES_PER_SCENE) for choices in (CORNERS, COLOURS))
    for corner, colour in zip(corners, colours, strict=True):
        size, kind = rng.randint(22, 30), rng.choice(SHAPES)
        left, top = (half * place + rng.randint(0, half - size) for place in CORNERS[corner])
        mask = _outline(kind, left, top, left + size - 1, top + size - 1)
        image.paste(tuple(level + rng.randint(-15, 15) for level in COLOURS[colour]), mask=mask)
        shapes.append(Shape((left, top, left + size, top + size), f"{colour} {kind}", np.array(mask)))
    return Scene(image, shapes)


def _outline(kind: str, left: int, top: int, right: int, bottom: int) -> Image.Image:
    canvas = ImageDraw.Draw(mask := Image.new("1", (SIDE, SIDE)))
    if kind == "square":
        canvas.rectangle((left, top, right, bottom), fill=1)
    elif kind == "ring":
        canvas.ellipse((left, top, right, bottom), outline=1, width=4)
    else:
        canvas.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], fill=1)
    return mask
