"""Image bytes to upright 8-bit RGB. The format is read from the bytes, never from a file name."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from megatron_patch.data.media.errors import MAX_IMAGE_PIXELS, MediaError, check_size

# Not every format that Pillow knows: it opens EPS by running Ghostscript on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = {_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)}  #: the turns that exchange width and height


def is_image(path: Path) -> bool:
    """By its header alone."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS):
            return True
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        return not isinstance(error, UnidentifiedImageError | PermissionError)


def decode_image(data: bytes, any_aspect: bool = False) -> Image.Image:
    """`any_aspect` is for a picture of which a model only sees crops."""
    with open_image(data, any_aspect) as image:
        return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    """The first frame, turned as its EXIF tag says, with transparency laid onto white."""
    image.load()  # first, since loading turns a TIFF and removes its tag
    turn = upright_turn(image)
    rgb = _to_rgb(image)
    return rgb if turn is None else rgb.transpose(turn)


@contextmanager
def open_image(data: bytes, any_aspect: bool = False) -> Iterator[Image.Image]:
    """Reads and checks only the header. Whatever fails inside the block becomes a MediaError."""
    try:
        with warnings.catch_warnings(action="ignore"):  # odd EXIF blocks, and sizes that we judge ourselves
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            check_size(*image.size, any_aspect=any_aspect)
            yield image
    except MediaError:
        raise
    except UnidentifiedImageError:
        raise MediaError("is not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise MediaError(f"has more than {MAX_IMAGE_PIXELS:,} pixels") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise MediaError("is a damaged image", str(error)) from None


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on some cameras' files.
    return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
        raise MediaError("has floating-point or 32-bit pixels, whose range is unknown")
    grey = (levels >> 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)
