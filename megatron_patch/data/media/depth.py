"""How many bits the levels of a 16-bit image use. Scanners store 10 or 12, which are almost black if read as 16."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, PpmImagePlugin, TiffImagePlugin

from megatron_patch.data.media.errors import MediaError

_ALMOST_BLACK = 2**12  #: below this, a 16-bit level is at most 15 of 255
_MAX_SAMPLE_VALUE = 281  #: a TIFF tag
_DECODERS = {"PNG": "png", "TIFF": "tiff", "PPM": "ppm", "JPEG2000": "jpeg2000"}
_REMEDY = "Give the true depth with --bit-depth N or data.bit_depth=N (16 keeps the levels), or save it with 8 bits"


class Levels(NamedTuple):
    """Those of one 16-bit image."""

    brightest: int
    stated_depth: int | None


def choose_depth(frames: Iterable[Levels | None], given: int | None) -> int | None:
    """For an image, or for all frames of a video. None where they are read as they are."""
    measured = [levels for levels in frames if levels]
    brightest = max((levels.brightest for levels in measured), default=0)
    if brightest == 0:
        return None
    stated = [depth for _, depth in measured if depth and brightest < 2**depth]
    depth = min(stated, default=given)
    detail = f"the brightest is {brightest:,}"
    if depth is None and brightest < _ALMOST_BLACK:
        raise MediaError("has 16-bit levels that would be almost black, and states no bit depth", detail, _REMEDY)
    if depth is not None and brightest >= 2**depth:
        raise MediaError(f"has levels beyond the given bit depth of {depth}", detail, _REMEDY)
    return None if depth == 16 else depth


def has_raw_levels(header: Image.Image, data: bytes) -> bool:
    """Whether it has 16-bit levels that nothing scales. Pillow scales by a PPM's maxval and JPEG 2000's precision."""
    if header.format == "PNG":
        return data[24] == 16
    if isinstance(header, PpmImagePlugin.PpmImageFile):
        arguments = header.tile[0].args
        return arguments == "I;16B" or (isinstance(arguments, tuple) and arguments[-1] == 0xFFFF)
    if header.format == "JPEG2000":
        return data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F == 15  # the first component's bits, less one
    if isinstance(header, TiffImagePlugin.TiffImageFile):
        return header.mode != "F" and header.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0] > 8
    return False


def measure_levels(header: Image.Image, data: bytes, given: int | None) -> Levels | None:
    """None, and nothing is decoded, unless it has raw levels."""
    if not has_raw_levels(header, data):
        return None
    stated = _png_depth(data) if header.format == "PNG" else _tiff_depth(header)
    if not header.mode.startswith("I") and not stated and not given:
        # Pillow reads more kinds of file than FFmpeg, and its upper 8 bits will do for a picture that is bright.
        brightest = int(np.asarray(header.convert("RGB")).max()) << 8
        if brightest > _ALMOST_BLACK:
            return Levels(brightest, None)
    levels = np.asarray(header) if header.mode.startswith("I") else _colour_levels(header, data)[..., :3]
    if stated and header.format == "PNG" and _is_scaled_up(levels, stated):
        stated = 16
    return Levels(int(levels.max()), stated)


def to_8_bits(image: Image.Image, depth: int = 16) -> Image.Image:
    """For grey. Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    levels = np.asarray(image)
    if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
        raise MediaError("has floating-point or 32-bit pixels, whose range is unknown")
    grey = (levels >> depth - 8).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def colours_to_8_bits(header: Image.Image, data: bytes, depth: int) -> Image.Image:
    """RGBA, as stored. Opacity is scaled like the colours, unless it goes beyond their depth."""
    levels = _colour_levels(header, data)
    opacity_depth = depth if levels[..., 3].max() < 2**depth else 16
    return Image.fromarray((levels >> np.array([depth, depth, depth, opacity_depth], np.uint16) - 8).astype(np.uint8))


def _colour_levels(header: Image.Image, data: bytes) -> np.ndarray:
    """uint16 [height, width, 4], as stored. Pillow drops the lower 8 bits of colours."""
    decoder = av.CodecContext.create(_DECODERS[str(header.format)], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.thread_count = 1
    try:
        (frame,) = decoder.decode(av.Packet(data)) or decoder.decode(None)
    except (av.FFmpegError, ValueError):
        raise MediaError("has 16-bit colours whose lower bits cannot be read", remedy="Save it as PNG") from None
    return VideoReformatter().reformat(frame, format="rgba64le", threads=1).to_ndarray()


def _png_depth(data: bytes) -> int | None:
    """From the sBIT chunk, which Pillow passes over."""
    start, colours = 8, 3 if data[25] & 2 else 1
    while True:
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IDAT":
            return None
        if kind == b"sBIT":
            return _as_stated(max(data[start + 8 : start + 8 + min(length, colours)], default=0))
        start += length + 12


def _tiff_depth(header: Image.Image) -> int | None:
    if not isinstance(header, TiffImagePlugin.TiffImageFile):
        return None
    most = max(header.tag_v2.get(_MAX_SAMPLE_VALUE, (0,))[:3])
    is_a_depth = most & (most + 1) == 0  # other values are only the brightest level that occurs
    return _as_stated(header.tag_v2[TiffImagePlugin.BITSPERSAMPLE][0]) or _as_stated(most.bit_length() * is_a_depth)


def _as_stated(depth: int) -> int | None:
    """16 only repeats the size of the container."""
    return depth if 8 <= depth < 16 else None


def _is_scaled_up(levels: np.ndarray, depth: int) -> bool:
    """PNG asks writers to stretch or shift levels to 16 bits whatever sBIT says, and not all do."""
    values = np.flatnonzero(np.bincount(levels.ravel()))
    upper = values >> 16 - depth
    stretched = np.rint(upper * 0xFFFF / (2**depth - 1))
    repeated = upper << 16 - depth | upper >> 2 * depth - 16
    is_bright = values[-1] >= 2**depth
    return is_bright or any(np.array_equal(values, each) for each in (upper << 16 - depth, stretched, repeated))
