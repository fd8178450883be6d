"""Parts of an image, and how much of a heat map lies in each."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np


class Patch(NamedTuple):
    """In pixels of the whole image."""

    x: int
    y: int
    width: int
    height: int

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.x + self.width, self.y + self.height

    def split(self) -> list["Patch"]:
        """Four, in reading order: strips of a long patch, or else quarters. The last ones take the remainder."""
        columns = 1 if self.height >= 2 * self.width else 4 if self.width >= 2 * self.height else 2
        return [
            Patch(left, top, right - left, bottom - top)
            for top, bottom in _cuts(self.y, self.height, 4 // columns)
            for left, right in _cuts(self.x, self.width, columns)
        ]


@dataclass(frozen=True)
class Guide:
    """A patch's heat map, as a say in the priority of every patch inside it."""

    patch: Patch
    level: int
    heat: np.ndarray  #: [height, width], from 0 to 1
    mass: float

    @classmethod
    def of(cls, patch: Patch, level: int, logits: np.ndarray) -> "Guide":
        if logits.shape != (patch.height, patch.width):
            raise ValueError(f"a heat map of shape {logits.shape} does not fit {patch}")
        heat = np.nan_to_num(logits.astype(np.float32), posinf=0, neginf=0, copy=False)
        heat -= heat.min()
        heat /= heat.max() or 1
        return cls(patch, level, heat, float(heat.sum(dtype=np.float64)))

    def priority(self, inner: Patch) -> float:
        left, top = inner.x - self.patch.x, inner.y - self.patch.y
        inside = self.heat[top : top + inner.height, left : left + inner.width].sum(dtype=np.float64)
        return float(inside) / self.mass / 4**self.level if self.mass else 0.0


def _cuts(start: int, length: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise([*(start + length // count * number for number in range(count)), start + length]))
