import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import decode_image
from megatron_patch.data.media.pixels import image_tensor
from tests.data.samples import encoded, picture

PHOTO = picture(48, 32)


def pixels(data):
    found = image_tensor(data).permute(1, 2, 0).numpy().astype(int)
    assert decode_image(data).size == found.shape[1::-1]
    return found


def with_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_turns_pixels_and_size(format, orientation):
    tagged = PHOTO.copy()
    tagged.info["exif"] = with_orientation(orientation).tobytes()
    expected = np.array(ImageOps.exif_transpose(tagged))
    found = pixels(encoded(PHOTO, format, exif=with_orientation(orientation)))
    assert found.shape == expected.shape
    assert np.abs(found - expected).mean() < 8


@pytest.mark.parametrize(
    ("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "GIF"), ("P", "PNG"), ("L", "JPEG"), ("1", "PNG")]
)
def test_colour_modes(mode, format):
    stored = PHOTO.convert(mode)
    assert np.abs(pixels(encoded(stored, format)) - np.array(stored.convert("RGB"))).mean() < 4


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bits_are_scaled_and_not_clipped(format):
    grey = np.array(PHOTO.convert("L"))
    assert (pixels(encoded(Image.fromarray(grey.astype(np.uint16) * 257), format)) == grey[..., None]).all()


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (Image.new("RGBA", (4, 4), (200, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 255, 128)), {"format": "WEBP", "lossless": True}, (127, 127, 255)),
        (Image.new("LA", (4, 4), (0, 0)), {}, (255, 255, 255)),
        (Image.new("P", (4, 4), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGB", (4, 4), (1, 2, 3)), {"transparency": (1, 2, 3)}, (255, 255, 255)),
    ],
)
def test_transparency_goes_onto_white(image, options, expected):
    assert (pixels(encoded(image, **options)) == expected).all()


def png_that_claims(width, height):
    data = encoded(PHOTO)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not an image"),
        (encoded(PHOTO, "EPS"), "not an image"),
        (encoded(picture(400, 300), "JPEG")[:-3000], "damaged"),
        (encoded(PHOTO)[:-200], "damaged"),
        (encoded(picture(402, 2)), "aspect ratio"),
        (png_that_claims(13_000, 13_000), "more than 160,000,000 pixels"),
        (png_that_claims(90_000, 90_000), "more than 160,000,000 pixels"),
        (encoded(PHOTO.convert("F"), "TIFF"), "floating-point"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("decode", [decode_image, image_tensor])
def test_sharding_and_training_refuse_the_same_files(decode, data, reason):
    with pytest.raises(MediaError, match=reason):
        decode(data)


def test_the_checks_and_their_workers_do_not_import_torch():
    code = "import sys, megatron_patch.data.shards.write; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
