"""Reads a benchmark in V*Bench's layout: folders of images, each beside a JSON file of the same stem."""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_patch.data.record import Corners
from megatron_patch.data.sources.draft import IMAGE_SUFFIXES
from megatron_patch.data.sources.row import Fields, RowError, as_list, as_text, show
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.inference.outputs import printable

_FIELDS = "Give `question`, `options` with the right one first, `target_object`, and `bbox` as x, y, width, height."


@dataclass(frozen=True)
class Case:
    group: str  #: its folder's name
    image: Path
    question: str
    options: list[str]  #: the first is the right one
    targets: list[tuple[str, Corners]]


def read_cases(root: Path, limit: int | None = None) -> tuple[list[Case], list[str]]:
    """The first `limit` of `root` and of each folder in it. Also returns why any of those is left out."""
    folders = [path for path in sorted(root.iterdir()) if path.is_dir() and not path.name.startswith(".")]
    cases, faults = [], []
    for folder in (root, *folders):
        images, descriptions = _files(folder)
        # Not a folder of other pictures, nor an index beside the folders. Questions that lack all their images count.
        if not (descriptions and (images or folder != root)):
            continue
        for stem in sorted(images.keys() | descriptions.keys())[:limit]:
            try:
                cases.append(_case(folder.resolve().name, images[stem], descriptions[stem]))
            except UserError as error:
                faults.append(printable(str(error)))
    if not cases:
        raise UserError(
            f"{root} holds no question. {faults[0] if faults else 'Put NAME.json beside each image NAME.jpg.'}"
        )
    return cases, faults


def _files(folder: Path) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    """The images and the JSON files, by stem."""
    images: dict[str, list[Path]] = defaultdict(list)
    descriptions: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in (".json", *IMAGE_SUFFIXES) and not path.name.startswith("."):
            (descriptions if path.suffix.lower() == ".json" else images)[path.stem].append(path)
    return images, descriptions


def _case(group: str, images: list[Path], descriptions: list[Path]) -> Case:
    if len(images) != 1 or len(descriptions) != 1:
        counts = f"{len(images)} image(s) and {len(descriptions)} JSON file(s)"
        raise UserError(f"{[*descriptions, *images][0]}: {counts} have this stem. Give one of each.")
    try:
        fields = Fields(read_json(descriptions[0]), "the file")
        question = as_text(fields.take("question"), "`question`")
        options = [as_text(option, "an option") for option in as_list(fields.take("options"))]
        names = [as_text(name, "a target's name") for name in as_list(fields.take("target_object"))]
    except RowError as error:
        raise UserError(f"{descriptions[0]}: {error.detail}") from None
    boxes = as_list(fields.take("bbox"))
    boxes = [boxes] if _is_box(boxes) else boxes
    if not all(text.strip() for text in (question, *options, *names)):
        raise UserError(f"{descriptions[0]} has an empty question, option or target. {_FIELDS}")
    if len(options) < 2:
        raise UserError(f"{descriptions[0]} has {len(options)} option(s). {_FIELDS}")
    if len(names) != len(boxes) or not all(map(_is_box, boxes)):
        raise UserError(f"{descriptions[0]} has {len(names)} target(s) and the boxes {show(boxes)}. {_FIELDS}")
    corners = [(x, y, x + width, y + height) for x, y, width, height in boxes]
    return Case(group, images[0], question, options, list(zip(names, corners, strict=True)))


def _is_box(value: Any) -> bool:
    numbers = isinstance(value, list) and all(isinstance(each, int | float) and math.isfinite(each) for each in value)
    return numbers and len(value) == 4 and min(value[2:]) > 0
