"""Boxes as left, top, right and bottom."""

from collections.abc import Sequence


def iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Intersection over union; 0 if either is empty or inside out."""
    shared = _area([*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])])
    return shared / (_area(first) + _area(second) - shared) if shared else 0.0


def _area(box: Sequence[float]) -> float:
    left, top, right, bottom = box
    return max(right - left, 0) * max(bottom - top, 0)
