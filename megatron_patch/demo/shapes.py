"""A visual question set that can be drawn offline: one coloured shape in one corner of each picture."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 56
COLOURS = {"red": (220, 40, 40), "green": (40, 180, 70), "blue": (50, 80, 230), "yellow": (235, 215, 50)}
CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
BACKGROUNDS = {"black": 15, "grey": 130, "white": 240}
QUESTIONS = ("What colour is the shape?", "Where is the shape?", "What colour is the background?")


@dataclass(frozen=True)
class Question:
    image: Path
    question: str
    answer: str


def draw_questions(folder: Path, name: str, count: int, seed: int) -> list[Question]:
    """Writes `name.jsonl` and a picture for each row. Every question needs its picture to be answered."""
    rng = random.Random(seed)
    (folder / name).mkdir(parents=True)
    questions = []
    for number in range(count):
        facts = [rng.choice(list(choices)) for choices in (COLOURS, CORNERS, BACKGROUNDS)]
        image = folder / name / f"{number:04}.png"
        _draw(rng, *facts).save(image)
        asked = number % len(QUESTIONS)
        questions.append(Question(image, QUESTIONS[asked], facts[asked]))
    rows = [{"image": f"{name}/{q.image.name}", "question": q.question, "answer": q.answer} for q in questions]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return questions


def _draw(rng: random.Random, colour: str, corner: str, background: str) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), (BACKGROUNDS[background] + rng.randint(-12, 12),) * 3)
    half, size = SIDE // 2, rng.randint(20, 26)
    left, top = (half * place + rng.randint(0, half - size) for place in CORNERS[corner])
    canvas = ImageDraw.Draw(image)
    fill = tuple(level + rng.randint(-20, 20) for level in COLOURS[colour])
    rng.choice([canvas.ellipse, canvas.rectangle])((left, top, left + size - 1, top + size - 1), fill=fill)
    return image
