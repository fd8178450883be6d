"""Where an image lies in SAM's square input. Pixels and boxes go through the same `View`, so they stay together."""

import random
from dataclasses import dataclass

import torch
from torchvision.transforms.v2.functional import InterpolationMode, resize

from megatron_patch.data.record import Corners


@dataclass(frozen=True)
class View:
    """Flip, resize, then crop to the square. Sizes and the offset are (height, width)."""

    side: int
    source: tuple[int, int]
    resized: tuple[int, int]
    offset: tuple[int, int] = (0, 0)
    flipped: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """What the picture covers, from the top left. The rest is padding."""
        return min(self.resized[0], self.side), min(self.resized[1], self.side)

    def point(self, x: float, y: float) -> tuple[float, float]:
        (height, width), (new_height, new_width), (top, left) = self.source, self.resized, self.offset
        return (width - x if self.flipped else x) * new_width / width - left, y * new_height / height - top

    def box(self, box: Corners) -> Corners:
        """It may reach beyond the picture."""
        (x1, top), (x2, bottom) = self.point(*box[:2]), self.point(*box[2:])
        return min(x1, x2), top, max(x1, x2), bottom

    def pixels(self, image: torch.Tensor) -> torch.Tensor:
        """The upright uint8 [3, height, width] -> [3, *size]"""
        (top, left), (height, width) = self.offset, self.size
        image = resize(image, list(self.resized), InterpolationMode.BILINEAR, antialias=True)
        return (image.flip(2) if self.flipped else image)[:, top : top + height, left : left + width]


def plain_view(source: tuple[int, int], side: int) -> View:
    """As SAM's processor does it."""
    return View(side, source, _scaled(source, side))


def jittered_view(source: tuple[int, int], side: int, scales: tuple[float, float], rng: random.Random) -> View:
    """Large-scale jitter."""
    flipped = rng.random() < 0.5
    resized = _scaled(source, rng.uniform(*scales) * side)
    along = rng.random()  # one draw for both axes
    top, left = (round(along * max(extent - side, 0)) for extent in resized)
    return View(side, source, resized, (top, left), flipped)


def clip_box(box: Corners, size: tuple[int, int]) -> Corners | None:
    """None if nothing of it is inside."""
    height, width = size
    left, top, right, bottom = max(box[0], 0.0), max(box[1], 0.0), min(box[2], width), min(box[3], height)
    return (left, top, right, bottom) if left < right and top < bottom else None


def _scaled(source: tuple[int, int], longest: float) -> tuple[int, int]:
    height, width = (max(int(extent * (longest / max(source)) + 0.5), 1) for extent in source)
    return height, width
