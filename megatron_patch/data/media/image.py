"""Image bytes to upright 8-bit RGB. The format is read from the bytes, never from a file name."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from megatron_patch.data.media.depth import Levels, colours_to_8_bits, has_raw_levels, measure_levels, to_8_bits
from megatron_patch.data.media.errors import MAX_IMAGE_PIXELS, MAX_METADATA_BYTES, MediaError, check_size
from megatron_patch.data.media.pages import check_one_page

# Not every format that Pillow knows: it opens EPS by running Ghostscript on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")

# Pillow has these limits only for the whole process. Its own is 1 MiB a chunk.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_METADATA_BYTES)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, MAX_METADATA_BYTES)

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


def check_image(data: bytes, bit_depth: int | None, any_aspect: bool = False) -> Levels | None:
    """For a file that has no record yet. It refuses several pages, and gives what `choose_depth` needs."""
    with open_image(data, any_aspect) as image:
        check_one_page(image, data)
        return measure_levels(image, data, bit_depth)


def decode_image(data: bytes, any_aspect: bool = False, bit_depth: int | None = None) -> Image.Image:
    """`any_aspect` is for a picture of which a model only sees crops. `bit_depth` is the record's."""
    with open_image(data, any_aspect) as image:
        if bit_depth is None or not has_raw_levels(image, data):
            return upright_rgb(image)
        if image.mode.startswith("I"):
            return upright_rgb(image, bit_depth)
        rgb, turn = _to_rgb(colours_to_8_bits(image, data, bit_depth)), upright_turn(image)
        return rgb if turn is None else rgb.transpose(turn)


def upright_rgb(image: Image.Image, bit_depth: int = 16) -> Image.Image:
    """The first frame, turned as its EXIF tag says, with transparency laid onto white."""
    image.load()  # first, since loading turns a TIFF and removes its tag
    turn = upright_turn(image)
    rgb = _to_rgb(image, bit_depth)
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
        if "MAX_TEXT_" in str(error):
            reason = f"has metadata that unpack to more than {MAX_METADATA_BYTES >> 20} MiB"
            raise MediaError(reason, remedy="Save it without its metadata") from None
        raise MediaError("is a damaged image", str(error)) from None


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on some cameras' files.
    return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _to_rgb(image: Image.Image, bit_depth: int = 16) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = to_8_bits(image, bit_depth)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
