"""A region's mask: as a row writes it, as it is stored, and as pixels."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from megatron_patch.data.media.errors import MAX_IMAGE_PIXELS
from megatron_patch.data.record import ImageEntry
from megatron_patch.data.sources.fields import Fields, as_coordinates, is_empty, show
from megatron_patch.data.sources.finishing import Canvas
from megatron_patch.data.sources.row import RowError

_COMPRESSED = re.compile("(?:[P-o]{0,6}[0-O])++")


@dataclass(frozen=True)
class Mask:
    """One of COCO's two forms, at the size of the upright image."""

    rle: str | None = None  #: the compressed `counts`
    polygons: tuple[tuple[float, ...], ...] = ()  #: each is x, y, x, y...


def decode_mask(mask: Mask, image: ImageEntry) -> np.ndarray:
    """bool [height, width], upright like the decoded image."""
    if mask.rle is None:
        polygons = [list(polygon) for polygon in mask.polygons]
        runs = coco_masks.merge(coco_masks.frPyObjects(polygons, image.height, image.width))
    else:
        runs = {"size": [image.height, image.width], "counts": mask.rle.encode()}
    with warnings.catch_warnings():
        # It predates NumPy 2. Naming the whole category would lift Python's own filter of it for other threads.
        warnings.filterwarnings("ignore", "__array__ implementation")
        return np.ascontiguousarray(coco_masks.decode(runs), dtype=bool)


def encode_mask(pixels: np.ndarray) -> Mask:
    return Mask(rle=coco_masks.encode(np.asfortranarray(pixels, dtype=np.uint8))["counts"].decode())


def checked_rle(counts: object, width: int, height: int) -> Mask | None:
    """None unless the runs, compressed or listed, cover the size exactly. pycocotools trusts them."""
    if min(width, height) < 1 or width * height > MAX_IMAGE_PIXELS:
        return None
    text = counts.decode("latin-1") if isinstance(counts, bytes) else counts
    runs = _decompressed(text) if isinstance(text, str) else text
    if not isinstance(runs, list) or any(type(run) is not int or run < 0 for run in runs):
        return None
    if sum(runs) != width * height:
        return None
    return Mask(rle=coco_masks.frPyObjects({"size": [height, width], "counts": runs}, height, width)["counts"].decode())


def _decompressed(text: str) -> list[int] | None:
    if not _COMPRESSED.fullmatch(text):
        return None
    # A character holds five bits, lowest first, and a flag that more follow. The last bit of a number is its sign.
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32) + 1
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, lengths))
    runs = np.add.reduceat((codes & 31) << shifts, starts) - (codes[ends - 1] >> 4 << 5 * lengths)
    for first in (1, 2):  # from the fourth on, a run is stored as its difference from the last of its colour
        runs[first::2] = np.cumsum(runs[first::2])
    return runs.tolist()


def read_mask(value: Any, what: str) -> tuple[Mask | None, tuple[int, int] | None]:
    """The mask, and the width and height that an RLE is made for."""
    if is_empty(value):
        return None, None
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):  # as in RefCLEF
        value = value[0]
    if isinstance(value, list):
        polygons = value if isinstance(value[0], list) else [value]
        return Mask(polygons=tuple(as_coordinates(each, f"a polygon of {what}") for each in polygons)), None
    if not isinstance(value, dict):
        raise RowError("bad mask", f"the mask of {what} is {show(value)}. Give COCO's polygons or RLE.")
    runs = Fields(value, "a mask")
    height, width = map(round, as_coordinates(runs.take("size"), f"the size of the mask of {what}", (2,)))
    mask = checked_rle(runs.take("counts"), width, height)
    if mask is None:
        raise RowError("bad mask", f"the RLE of {what} does not add up to {width}x{height} pixels. Encode it again.")
    return mask, (width, height)


def placed_mask(mask: Mask, canvas: Canvas, changes: Counter[str]) -> Mask | None:
    if mask.rle is None:
        polygons = tuple(_placed_polygon(polygon, canvas) for polygon in mask.polygons if len(polygon) >= 6)
        changes["polygons left out (under three corners)"] += len(mask.polygons) - len(polygons)
        return Mask(polygons=polygons) if polygons else None
    if canvas.mirrors is None:
        return mask
    pixels = decode_mask(mask, replace(canvas.image, width=canvas.image.height, height=canvas.image.width)).T
    return encode_mask(pixels[:: -1 if canvas.mirrors[1] else 1, :: -1 if canvas.mirrors[0] else 1])


def _placed_polygon(polygon: Sequence[float], canvas: Canvas) -> tuple[float, ...]:
    values = tuple(value for corner in batched(polygon, 2) for value in canvas.point(*corner))
    # pycocotools draws every edge in memory, however far it goes.
    if max(map(abs, values)) > 4 * max(canvas.image.width, canvas.image.height):
        raise RowError("bad mask", f"a polygon reaches far outside the {canvas}. Correct it.")
    return values
