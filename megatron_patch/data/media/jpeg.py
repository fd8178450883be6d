"""Ordinary JPEG files straight to an array, at full size or scaled down while they are decoded."""

import numpy as np
import simplejpeg
from PIL import Image

#: For each reduction, how many times the final size must still remain (an eighth saves little more). The decoder only
#: averages blocks, so the bicubic filter needs pixels to spare. With these a photograph is off by under one level.
_HEADROOM = {4: 3.0, 2: 1.7}


def is_plain_jpeg(header: Image.Image) -> bool:
    """MPO is what cameras write when they append a preview."""
    return header.format in ("JPEG", "MPO") and header.mode in ("RGB", "L")


def choose_reduction(source: tuple[int, int], target: tuple[int, int]) -> int:
    ratio = min(old / new for old, new in zip(source, target, strict=True))
    return next((reduction for reduction, headroom in _HEADROOM.items() if ratio >= reduction * headroom), 1)


def decode_jpeg(data: bytes, header: Image.Image, reduction: int = 1) -> np.ndarray | None:
    """uint8 [height, width, 3] as stored, with each side divided and rounded up. At full size it equals Pillow's.

    None for a file with any flaw, which is then Pillow's to judge.
    """
    width, height = (-(-side // reduction) for side in header.size)
    smallest = {"min_width": width, "min_height": height, "min_factor": reduction} if reduction > 1 else {}
    try:
        pixels = simplejpeg.decode_jpeg(data, "RGB", fastdct=False, fastupsample=False, strict=True, **smallest)
    except ValueError:
        return None
    return pixels if pixels.shape[:2] == (height, width) else None
