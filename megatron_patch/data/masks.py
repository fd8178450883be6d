"""A region's mask as pixels, and back."""

import re
import warnings

import numpy as np
from pycocotools import mask as coco_masks

from megatron_patch.data.media.errors import MAX_IMAGE_PIXELS
from megatron_patch.data.record import ImageEntry, Mask

_COMPRESSED = re.compile("(?:[P-o]{0,6}[0-O])++")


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
