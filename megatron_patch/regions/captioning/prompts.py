"""Users' boxes and points, and the points that stand in for boxes in the ablations."""

import math
import random
from collections.abc import Sequence

import numpy as np

from megatron_patch.errors import UserError
from megatron_patch.regions.captioning.segmenter import Prompt
from megatron_patch.regions.encoder import clip_box


def checked_box(values: Sequence[float], width: int, height: int) -> Prompt:
    """Clipped to the image."""
    left, top, right, bottom = box = _numbers(values, "box", "x1,y1,x2,y2")
    if left >= right or top >= bottom:
        raise UserError(f"The box {_text(box)} is empty. Give its corners as x1,y1,x2,y2, not a width and a height.")
    if clipped := clip_box((left, top, right, bottom), (height, width)):
        return clipped
    raise UserError(f"The box {_text(box)} lies outside the image of {width}x{height} pixels. Correct or remove it.")


def checked_point(values: Sequence[float], width: int, height: int) -> Prompt:
    x, y = point = _numbers(values, "point", "x,y")
    if not (0 <= x <= width and 0 <= y <= height):
        raise UserError(
            f"The point {_text(point)} lies outside the image of {width}x{height} pixels. Correct or remove it."
        )
    return point


def center_point(box: Prompt) -> Prompt:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def random_point_in_box(box: Prompt, rng: random.Random) -> Prompt:
    return rng.uniform(box[0], box[2]), rng.uniform(box[1], box[3])


def random_point_in_mask(box: Prompt, mask: np.ndarray, rng: random.Random) -> Prompt:
    rows, columns = mask.nonzero()
    if not len(rows):
        return center_point(box)
    chosen = rng.randrange(len(rows))
    return float(columns[chosen]), float(rows[chosen])


def _numbers(values: Sequence[float], kind: str, form: str) -> Prompt:
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != len(form.split(",")) or not all(map(math.isfinite, numbers)):
        raise UserError(f"{values!r} is not a {kind}. Give each as the numbers {form}, in pixels.")
    return numbers


def _text(prompt: Prompt) -> str:
    return ",".join(f"{value:g}" for value in prompt)
