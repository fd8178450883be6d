"""Searches and replies as JSON and as pictures. Boxes and patches are left, top, right and bottom."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from megatron_patch.search.searching.algorithm import Detection, SearchResult, Step
from megatron_patch.search.searching.answering import Reply
from megatron_patch.search.searching.drawing import draw_search


def search_json(result: SearchResult) -> dict[str, Any]:
    return {
        "name": result.name,
        "success": result.success,
        **_detection(result.best),
        "others": list(map(_detection, result.others)),
        "patch": result.patch.corners,
        "path_length": result.path_length,
        "visited": result.visited,
        "ending": result.ending,
        "steps": list(map(_step, result.steps)),
    }


def reply_json(question: str, options: Sequence[str], reply: Reply) -> dict[str, Any]:
    ranking = {"options": list(options), "losses": losses_json(reply.losses)} if options else {}
    searches = list(map(search_json, reply.searches))
    return {"question": question, "first_reply": reply.first, "answer": reply.answer, **ranking, "searches": searches}


def losses_json(losses: Sequence[float]) -> list[float | None]:
    return [loss if math.isfinite(loss) else None for loss in losses]


def save_pictures(image: Image.Image, results: Sequence[SearchResult], folder: Path, prefix: str = "") -> None:
    for number, result in enumerate(results, 1):
        words = re.sub(r"\W+", "-", result.name)[:40].strip("-")
        draw_search(image, result).save(folder / f"{prefix}{number}-{words}.png")


def _detection(found: Detection | None) -> dict[str, Any]:
    return {"box": found and [round(value, 2) for value in found.box], "confidence": found and found.confidence}


def _step(step: Step) -> dict[str, Any]:
    cue = step.cue and {"kind": step.cue.kind, "name": step.cue.name, "answer": step.cue.answer}
    place = {"patch": step.patch.corners, "level": step.level, "priority": step.priority}
    return {**place, **_detection(step.best), "cue": cue}
