"""Scores the answers with and without search, and the search itself."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from PIL import Image

from megatron_patch.inference.boxes import iou
from megatron_patch.search.searching.answering import Answerer, Find, lowest
from megatron_patch.search.searching.cases import Case
from megatron_patch.search.searching.results import losses_json, reply_json, search_json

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
