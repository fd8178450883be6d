"""A region's mask as pixels, and back."""

import warnings

import numpy as np
from pycocotools import mask as coco_masks

from megatron_patch.data.record import ImageEntry, Mask


def decode_mask(mask: Mask, image: ImageEntry) -> np.ndarray:
    """bool [height, width], upright like the decoded image."""
    if mask.rle is None:
        polygons = [list(polygon) for polygon in mask.polygons]
        runs = coco_masks.merge(coco_masks.frPyObjects(polygons, image.height, image.width))
    else:
        runs = {"size": [image.height, image.width], "counts": mask.rle.encode()}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its __array__ predates NumPy 2
        return np.ascontiguousarray(coco_masks.decode(runs), dtype=bool)


def encode_mask(pixels: np.ndarray) -> Mask:
    return Mask(rle=coco_masks.encode(np.asfortranarray(pixels, dtype=np.uint8))["counts"].decode())
