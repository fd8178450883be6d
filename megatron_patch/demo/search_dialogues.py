"""What the search demo's model is told in words."""

import json
import random
from pathlib import Path

from PIL import Image

from megatron_patch.demo.search_scenes import PATCH, PLACES, SIDE, USUAL_PLACES, Scene, towel_name
from megatron_patch.inference.search.context import QUESTION as WHERE
from megatron_patch.models.locator.shape import TOKEN
from megatron_patch.tasks.search.conversation import ANSWER, QUESTION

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
