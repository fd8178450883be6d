"""The search demo's drawn scenes, and the dialogues about them."""

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from megatron_patch.search.encoder import ANSWER, QUESTION
from megatron_patch.search.locator.shape import TOKEN
from megatron_patch.search.searching.algorithm import QUESTION as WHERE

#: A scene is 4 x 4 of the search's smallest patches, and each of those has 2 x 2 spots for a towel. So no towel lies
#: across a line along which the search splits.
PATCH, SPOT = 112, 56
SIDE = 4 * PATCH
TOWEL_SIDES = (22, 27)
#: A spot is 2 x 2 cells of the locator's grid. This tiny model splits its confidence between them if a towel is centred
#: where they meet, so centres keep this far from there.
OFF_CENTRE = 5
GROUND = (50, 50, 65)
PLACES = {"sand": (200, 170, 50), "grass": (20, 130, 30), "clay": (160, 45, 20)}
PLACE_SHAPES = ((3, 3), (4, 2), (2, 4))  #: in spots
COLOURS = {"red": (240, 10, 10), "green": (10, 240, 10), "blue": (10, 10, 240)}
USUAL_PLACES = {"red": "grass", "green": "clay", "blue": "sand"}
USUALLY = 0.9  #: how often the towel to find lies there
FILLED, STRIPED = 0.85, 0.35  #: the shares of spots with a towel, and of towels with stripes

type Box = tuple[int, int, int, int]  #: x, y, width, height
type Spot = tuple[int, int]


@dataclass(frozen=True)
class Scene:
    image: Path
    things: list[tuple[str, Box]]  #: the places and the striped towels
    colour: str  #: of the towel to find, which is the only striped one of its colour

    @property
    def target(self) -> Box:
        return next(box for name, box in self.things if name == towel_name(self.colour))


def towel_name(colour: str) -> str:
    return f"striped {colour} towel"


def draw_scenes(folder: Path, count: int, seed: int) -> list[Scene]:
    rng = random.Random(seed)
    folder.mkdir(parents=True)
    scenes = []
    for number, colour in zip(range(count), itertools.cycle(COLOURS)):
        pixels, things = draw(colour, rng)
        scenes.append(Scene(folder / f"{number:04}.png", things, colour))
        Image.fromarray(pixels).save(scenes[-1].image, compress_level=1)
    return scenes


def draw(wanted: str, rng: random.Random) -> tuple[np.ndarray, list[tuple[str, Box]]]:
    pixels = np.full((SIDE, SIDE, 3), _varied(GROUND, rng), dtype=np.uint8)
    spots = list(itertools.product(range(0, SIDE, SPOT), repeat=2))
    places = _lay_out_places(rng)
    for place, (x, y, width, height) in places.items():
        pixels[y : y + height, x : x + width] = _varied(PLACES[place], rng)
    things = list(places.items())
    target = rng.choice(_spots_in(places[USUAL_PLACES[wanted]]) if rng.random() < USUALLY else spots)
    for spot in spots:
        if spot != target and rng.random() > FILLED:
            continue
        colour = wanted if spot == target else rng.choice(list(COLOURS))
        width, height = rng.randint(*TOWEL_SIDES), rng.randint(*TOWEL_SIDES)
        x, y = spot[0] + _offset(width, rng), spot[1] + _offset(height, rng)
        towel, shade = pixels[y : y + height, x : x + width], np.array(_varied(COLOURS[colour], rng))
        if spot == target or (colour != wanted and rng.random() < STRIPED):
            towel[y % 2 :: 2], towel[1 - y % 2 :: 2] = shade, 255
            things.append((towel_name(colour), (x, y, width, height)))
        else:
            towel[:] = (shade + 255) // 2  # as stripes look from afar
    return pixels, things


def write_instances(path: Path, scenes: list[Scene]) -> None:
    """In COCO's form. Places are marked as crowds, which have a mask to learn and no box."""
    names = [*PLACES, *map(towel_name, COLOURS)]
    things = [(number, name, box) for number, scene in enumerate(scenes) for name, box in scene.things]
    images = [scene.image.relative_to(path.parent).as_posix() for scene in scenes]
    content: dict[str, Any] = {
        "images": [{"id": n, "file_name": name, "width": SIDE, "height": SIDE} for n, name in enumerate(images)],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": names.index(name),
                "bbox": [x, y, w, h],
                "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
                "iscrowd": int(name in PLACES),
            }
            for number, (image, name, (x, y, w, h)) in enumerate(things)
        ],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
    }
    path.write_text(json.dumps(content), encoding="utf-8")


def _offset(length: int, rng: random.Random) -> int:
    return rng.choice([at for at in range(1, SPOT - length) if abs(at + (length - SPOT) / 2) >= OFF_CENTRE])


def _lay_out_places(rng: random.Random) -> dict[str, Box]:
    while True:
        places = {}
        for place in PLACES:
            width, height = (count * SPOT for count in rng.choice(PLACE_SHAPES))
            x, y = (rng.randrange(0, SIDE - side + 1, SPOT) for side in (width, height))
            places[place] = (x, y, width, height)
        covered = [spot for box in places.values() for spot in _spots_in(box)]
        if len(covered) == len(set(covered)):
            return places


def _spots_in(box: Box) -> list[Spot]:
    x, y, width, height = box
    return list(itertools.product(range(x, x + width, SPOT), range(y, y + height, SPOT)))


def _varied(colour: tuple[int, int, int], rng: random.Random) -> list[int]:
    return [level + rng.randint(-10, 10) for level in colour]


type Exchange = tuple[str, str]

#: Common sense, for the search's context cue.
CONTEXT = [
    (WHERE.format(name=towel_name(colour)), f"It is most likely to appear on {place}.")
    for colour, place in USUAL_PLACES.items()
]
#: A pretrained model's states already tell names apart; a random one's do not, and boxes alone teach that too slowly.
#: So it first learns to say either [LOC] or, in its place, a word for the name.
WORDS = {place: place.upper() for place in PLACES} | {towel_name(colour): colour.upper() for colour in USUAL_PLACES}
READING = [
    (QUESTION.format(name=name), answer)
    for name, word in WORDS.items()
    for answer in (ANSWER.replace(TOKEN, word), ANSWER)
]
#: The words stand alone here, so that the space before one stays a token of its own, as it does before [LOC].
CORPUS = ["user", "assistant", "Sure,", *WORDS.values(), *(q for q, _ in READING), *(t for e in CONTEXT for t in e)]


def draw_views(folder: Path, scenes: list[Scene], seed: int) -> list[Path]:
    """A patch of each scene, as the model would see it in a search."""
    rng = random.Random(seed)
    folder.mkdir(parents=True)
    for scene in scenes:
        side = SIDE // rng.choice([1, 2, 4])
        x, y = rng.randrange(0, SIDE, side), rng.randrange(0, SIDE, side)
        with Image.open(scene.image) as image:
            image.crop((x, y, x + side, y + side)).resize((PATCH, PATCH)).save(folder / scene.image.name)
    return [folder / scene.image.name for scene in scenes]


def write_dialogues(path: Path, exchanges: list[Exchange], views: list[Path]) -> Path:
    rows = [
        {"image": view.relative_to(path.parent).as_posix(), "question": question, "answer": answer}
        for view in views
        for question, answer in exchanges
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
