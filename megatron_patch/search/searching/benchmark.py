"""A benchmark in V*Bench's layout: its questions, and their scores."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image

from megatron_patch.data.record import Corners
from megatron_patch.data.sources.draft import IMAGE_SUFFIXES
from megatron_patch.data.sources.fields import Fields, as_list, as_text, show
from megatron_patch.data.sources.row import RowError
from megatron_patch.errors import UserError, printable
from megatron_patch.files import read_json
from megatron_patch.inference.metrics import iou
from megatron_patch.search.searching.answering import Answerer, Find, lowest
from megatron_patch.search.searching.results import losses_json, reply_json, search_json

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


TITLES = {
    "questions": "Questions",
    "accuracy_without_search": "Without search",
    "accuracy_with_search": "With search",
    "questions_searched": "Searched",
    "targets": "Targets",
    "search_accuracy": "Located",
    "mean_path_length": "Path length",
}


def run_case(case: Case, image: Image.Image, answerer: Answerer, find: Find, given_objects: bool) -> dict[str, Any]:
    """The search is scored on the case's own names, whichever the answering model asks for."""
    names = [name for name, _ in case.targets]
    reply = answerer.reply(image, case.question, case.options, find, names if given_objects else ())
    unaided = answerer.model.losses([image], [case.question], case.options) if reply.searches else reply.losses
    targets = []
    for name, box in case.targets:
        result = find(name)
        overlap = iou(result.box, box) if result.box else 0.0
        targets.append({"true_box": box, "iou": overlap, "correct": result.success and overlap > 0.5})
        targets[-1] |= search_json(result)
    return {
        "folder": case.group,
        "image": case.image.name,
        "correct_without_search": credit(unaided),
        "correct_with_search": credit(reply.losses),
        "losses_without_search": losses_json(unaided),
        **reply_json(case.question, case.options, reply),
        "targets": targets,
    }


def credit(losses: Sequence[float]) -> float:
    """The first option is the right one. In a tie it gets what a fair draw would give."""
    tied = lowest(losses)
    return 1 / len(tied) if 0 in tied else 0.0


def summarise(lines: Sequence[dict[str, Any]]) -> dict[str, Any]:
    folders = defaultdict(list)
    for line in lines:
        folders[line["folder"]].append(line)
    return {"folders": {name: _figures(own) for name, own in folders.items()}, "overall": _figures(lines)}


def table(summary: dict[str, Any]) -> list[str]:
    rows = [*summary["folders"].items(), ("overall", summary["overall"])]
    width = max(len(name) for name, _ in rows)
    lines = ["  ".join([" " * width, *TITLES.values()])]
    for name, figures in rows:
        cells = (_cell(key, figures[key]).rjust(len(title)) for key, title in TITLES.items())
        lines.append("  ".join([name.ljust(width), *cells]))
    return lines


def _figures(lines: Sequence[dict[str, Any]]) -> dict[str, float | None]:
    targets = [target for line in lines for target in line["targets"]]
    return {
        "questions": len(lines),
        "accuracy_without_search": _mean(line["correct_without_search"] for line in lines),
        "accuracy_with_search": _mean(line["correct_with_search"] for line in lines),
        "questions_searched": sum(bool(line["searches"]) for line in lines),
        "targets": len(targets),
        "search_accuracy": _mean(target["correct"] for target in targets),
        "mean_path_length": _mean(target["path_length"] for target in targets if target["correct"]),
    }


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _cell(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if "accuracy" in key else f"{round(value, 2):g}"
