"""What the last stage needs to know about one query. It is sent to every rank, so it is kept small."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert

from megatron_patch.data.masks import decode_mask
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Mask
from megatron_patch.models.common.attention import to_device
from megatron_patch.tasks.search.queries import Query


@dataclass(frozen=True)
class PackedMask:
    size: tuple[int, int]  #: height and width
    bits: bytes
    empty: bool

    @classmethod
    def of(cls, pixels: np.ndarray) -> "PackedMask":
        return cls((pixels.shape[0], pixels.shape[1]), np.packbits(pixels).tobytes(), not pixels.any())

    def pixels(self, device: torch.device) -> Tensor:
        levels = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.size[0] * self.size[1])
        return to_device(torch.from_numpy(levels).view(self.size), device).bool()


@dataclass(frozen=True)
class Target:
    boxes: Tensor | None  #: [boxes, 4]: centre x, centre y, width and height, as shares of the view; None if unknown
    mask: PackedMask | None


def build_target(query: Query, mask_side: int) -> Target:
    boxes = None if query.boxes is None else box_convert(torch.tensor(query.boxes).view(-1, 4), "xyxy", "cxcywh")
    if query.masks is None:
        return Target(boxes, None)
    left, top, right, bottom = query.window
    union = np.zeros((bottom - top, right - left), dtype=bool)
    polygons = tuple(polygon for mask in query.masks for polygon in mask.polygons)  # drawn at once, which is faster
    for mask in [*(mask for mask in query.masks if mask.rle), *([Mask(polygons=polygons)] if polygons else [])]:
        union |= decode_mask(mask, query.image)[top:bottom, left:right]
    if (scale := mask_side / max(union.shape)) < 1:
        height, width = (max(1, round(side * scale)) for side in union.shape)
        covered = np.asarray(Image.fromarray(union * np.uint8(255)).resize((width, height), Image.Resampling.BOX))
        union = covered > covered.max() // 2  # so that an object smaller than a pixel does not vanish
    return Target(boxes, PackedMask.of(union))


def token_grid(visual: Visual, by_columns: bool) -> Tensor:
    """[rows, columns]: which of an image's tokens shows each place. Tiles are joined, and a thumbnail is left out."""
    frames, high, wide = visual.grid
    merge = round((frames * high * wide / visual.tokens) ** 0.5)
    across, down = visual.tiles or (1, 1)
    rows, columns = high // merge, wide // merge
    tokens = torch.arange(down * across * rows * columns)
    tiles = tokens.view(down, across, columns, rows).mT if by_columns else tokens.view(down, across, rows, columns)
    return tiles.transpose(1, 2).reshape(down * rows, across * columns)
