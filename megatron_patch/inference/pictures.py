"""Pictures that come from a command line or a crop, and not from a dataset."""

import math
from pathlib import Path

from PIL import Image

from megatron_patch.data.media.depth import choose_depth
from megatron_patch.data.media.errors import MAX_ASPECT_RATIO, MediaError
from megatron_patch.data.media.image import check_image, decode_image
from megatron_patch.errors import UserError


def read_picture(path: Path, any_aspect: bool = False) -> Image.Image:
    """Upright RGB."""
    try:
        data = path.read_bytes()
        return decode_image(data, any_aspect, choose_depth([check_image(data, None, any_aspect)], None))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except MediaError as error:
        raise UserError(f"{path} {error}.") from None


def not_thin(picture: Image.Image, least_side: int = 1) -> Image.Image:
    """Stretches a strip that processors would refuse."""
    least = max(least_side, math.ceil(max(picture.size) / MAX_ASPECT_RATIO))
    return picture.resize((max(picture.width, least), max(picture.height, least)))
