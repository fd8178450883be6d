"""The files of a foreign sample as plain values. Nothing in a file can run."""

import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import upright_rgb
from megatron_patch.data.media.limits import check_size
from megatron_patch.data.media.pixels import from_pillow
from megatron_patch.data.sources.json_text import parse_row
from megatron_patch.data.sources.media_fields import IMAGE_SUFFIXES
from megatron_patch.data.sources.pickles import unpickle
from megatron_patch.data.sources.row import (
    MAX_IMAGE_BYTES,
    MAX_NESTING,
    MAX_ROW_SIZE,
    MAX_ROW_VALUES,
    MAX_VIDEO_BYTES,
    RowError,
    row_too_deep,
    row_too_large,
)

type Files = Mapping[str, bytes]  #: of one sample, by what follows the key's dot, such as "jpg" or "0.png"

TEXT_SUFFIXES = (".txt", ".text", ".transcript")
JSON_SUFFIXES = (".json", ".jsn")
_LABEL_SUFFIXES = (".cls", ".cls2", ".index", ".inx", ".id")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pyd", ".jpgs", ".pngs", ".videos", ".mp4s", ".mp3s", ".wavs")


def suffix_of(name: str) -> str:
    return "." + name.rpartition(".")[2].lower()


def size_limit(name: str) -> int:
    """The most bytes that a file of this kind may have, as for annotation files and their media."""
    if suffix_of(name) in TEXT_SUFFIXES + JSON_SUFFIXES + _LABEL_SUFFIXES:
        return MAX_ROW_SIZE
    return MAX_IMAGE_BYTES if suffix_of(name) in IMAGE_SUFFIXES else MAX_VIDEO_BYTES


def decode_file(name: str, content: bytes) -> Any:
    """By its suffix, as Energon and Pai-Megatron-Patch choose. Images and videos stay bytes."""
    suffix = suffix_of(name)
    try:
        if suffix in TEXT_SUFFIXES + _LABEL_SUFFIXES:
            return content.decode("utf-8-sig")
        if suffix in JSON_SUFFIXES:
            return parse_row(content.decode("utf-8-sig"))
        if suffix in _PICKLE_SUFFIXES:
            return plain(unpickle(content))
        if suffix == ".npy":
            return plain(np.load(io.BytesIO(content), allow_pickle=False))
        if suffix == ".pth":
            return plain(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
    except (RowError, MediaError):
        raise
    except UnicodeDecodeError:
        raise RowError("bad text", f"its .{name} file is not UTF-8") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise RowError("bad record", f"its .{name} file is not plain data ({type(error).__name__})") from None
    return content


def plain(value: Any) -> Any:
    """With lists for arrays, and a file's bytes for each picture. Raises RowError or MediaError."""
    return _Plain().of(value)


def encode_pixels(pixels: torch.Tensor) -> bytes:
    """uint8 [3, height, width] as an uncompressed image file."""
    file = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy()).save(file, "PPM")
    return file.getvalue()


class _Plain:
    """What JSON could hold, and bytes. A small pickle can refer to itself, or to one list or text a billion times."""

    def __init__(self) -> None:
        self._values = self._characters = 0

    def of(self, value: Any, depth: int = 0) -> Any:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if self._values > MAX_ROW_VALUES or self._characters > MAX_ROW_SIZE:
            raise row_too_large()
        if depth > MAX_NESTING:
            raise row_too_deep()
        if isinstance(value, list | tuple):
            return [self.of(item, depth + 1) for item in value]
        if isinstance(value, dict):
            return {str(self.of(key, depth + 1)): self.of(item, depth + 1) for key, item in value.items()}
        if isinstance(value, Image.Image):
            return encode_pixels(from_pillow(upright_rgb(value)))
        if isinstance(value, torch.Tensor) and value.ndim >= 2:
            return _tensor_image(value.detach())
        if isinstance(value, torch.Tensor | np.ndarray):
            if math.prod(max(side, 1) for side in value.shape) > MAX_ROW_VALUES:
                raise row_too_large()
            return self.of(value.tolist(), depth)
        return value


def _tensor_image(image: torch.Tensor) -> bytes:
    check_size(image.shape[-1], image.shape[-2])
    is_picture = image.ndim == 3 and image.shape[0] in (1, 3)
    if (
        is_picture and image.is_floating_point() and image.min() >= 0 and image.max() <= 1
    ):  # as Energon's decoder gives them
        image = (image * 255).round().to(torch.uint8)
    if not is_picture or image.dtype != torch.uint8:
        raise RowError("bad media", "a tensor is not an image: [3, height, width], in uint8 or from 0 to 1")
    return encode_pixels(image.expand(3, -1, -1))
