"""What a search writes: its path as JSON and as a picture."""

import math
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from megatron_patch.data.record import Corners
from megatron_patch.search.searching.algorithm import Detection, Patch, SearchResult, Step
from megatron_patch.search.searching.answering import Reply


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


COLUMNS, TILE, GAP = 4, 256, 8
FONT_SIZE, LINE, CAPTION_LINES = 13, 16, 3
WIDTH = COLUMNS * (TILE + GAP) - GAP
PATH, FOUND, DOUBTED, HEAT = "#0a60d0", "#00b040", "#ff9000", "#ff0030"
HEAT_OPACITY = 170


def draw_search(image: Image.Image, result: SearchResult) -> Image.Image:
    overview = _overview(image, result)
    top, row_height = overview.height + LINE + 3 * GAP, TILE + CAPTION_LINES * LINE + 2 * GAP
    sheet = Image.new("RGB", (WIDTH + 2 * GAP, top + math.ceil(result.visited / COLUMNS) * row_height), "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(FONT_SIZE)
    canvas.text((GAP, GAP), textwrap.shorten(verdict(result), 170), "black", font)
    sheet.paste(overview, (GAP, LINE + 2 * GAP))
    for index, step in enumerate(result.steps):
        x, y = GAP + index % COLUMNS * (TILE + GAP), top + index // COLUMNS * row_height
        lines = textwrap.wrap(f"{index + 1}. {_caption(step)}", 38, max_lines=CAPTION_LINES)
        canvas.multiline_text((x, y), "\n".join(lines), "black", font, spacing=LINE - FONT_SIZE)
        tile = _tile(image, step)
        if index + 1 == result.path_length and result.box:
            _outline(tile, step.patch, result.box, FOUND if result.success else DOUBTED)
        sheet.paste(tile, (x, y + CAPTION_LINES * LINE))
    return sheet


def verdict(result: SearchResult) -> str:
    effort = f"{result.visited} patches" if result.visited > 1 else "1 patch"
    if result.ending == "limit":
        effort += " (--max-patches)"
    if result.best is None:
        return f"{result.name}: not found in {effort}."
    box = f"{[round(value) for value in result.best.box]}, confidence {result.best.confidence:.2f}"
    if result.success:
        return f"{result.name}: found at {box}, in {effort}."
    return f"{result.name}: not found in {effort}. The best guess is {box}."


def _caption(step: Step) -> str:
    caption = f"level {step.level}, confidence {step.best.confidence if step.best else 0:.2f}"
    return f"{caption}; {step.cue.kind} cue: {step.cue.name}" if step.cue else caption


def _overview(image: Image.Image, result: SearchResult) -> Image.Image:
    whole, picture = result.steps[0].patch, _fitted(image, WIDTH, WIDTH * 3 // 4)
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(FONT_SIZE + 3)
    for step in result.steps[1:]:
        _outline(picture, whole, step.patch.corners, PATH)
    for number, step in enumerate(result.steps[1:], 2):
        left, top, right, bottom = _scaled(picture, whole, step.patch.corners)
        middle = ((left + right) / 2, (top + bottom) / 2)  # patches share corners, but no middle
        canvas.text(middle, str(number), "white", font, "mm", stroke_width=3, stroke_fill=PATH)
    for each in filter(None, (*result.others, result.best)):
        _outline(picture, whole, each.box, FOUND if result.success else DOUBTED)
    return picture


def _tile(image: Image.Image, step: Step) -> Image.Image:
    tile = _fitted(image.crop(step.patch.corners), TILE, TILE)
    if step.cue:
        tile = tile.convert("L").convert("RGB")  # so that only the heat is red
        heat = Image.fromarray((step.cue.guide.heat * HEAT_OPACITY).astype(np.uint8))
        tile.paste(HEAT, (0, 0), heat.resize(tile.size, Image.Resampling.BILINEAR))
    return tile


def _fitted(image: Image.Image, width: int, height: int) -> Image.Image:
    scale = min(width / image.width, height / image.height)
    return image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)))


def _scaled(picture: Image.Image, shown: Patch, box: Corners) -> Corners:
    """From the whole image to a picture of the patch `shown`."""
    left, right = ((x - shown.x) * picture.width / shown.width for x in sorted(box[::2]))
    top, bottom = ((y - shown.y) * picture.height / shown.height for y in sorted(box[1::2]))
    return left, top, right, bottom


def _outline(picture: Image.Image, shown: Patch, box: Corners, colour: str) -> None:
    left, top, right, bottom = _scaled(picture, shown, box)
    canvas = ImageDraw.Draw(picture)
    if colour != PATH:  # a white rim, for any background
        canvas.rectangle((left - 3, top - 3, right + 3, bottom + 3), outline="white", width=2)
    canvas.rectangle((left - 1, top - 1, right + 1, bottom + 1), outline=colour, width=2)
