"""The files of a foreign sample as plain values. Nothing in a file can run."""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from PIL import Image

from megatron_patch.data.sources.json_text import parse_row
from megatron_patch.data.sources.row import MAX_NESTING, MAX_ROW_VALUES, RowError, row_too_deep, row_too_large

type Files = Mapping[str, bytes]  #: of one sample, by what follows the key's dot, such as "jpg" or "0.png"

TEXT_SUFFIXES = (".txt", ".text", ".transcript")
JSON_SUFFIXES = (".json", ".jsn")
_LABEL_SUFFIXES = (".cls", ".cls2", ".index", ".inx", ".id")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pyd", ".jpgs", ".pngs", ".videos", ".mp4s", ".mp3s", ".wavs")


def suffix_of(name: str) -> str:
    return "." + name.rpartition(".")[2].lower()


def decode_file(name: str, content: bytes) -> Any:
    """By its suffix, as Energon and Pai-Megatron-Patch choose. Images and videos stay bytes."""
    suffix = suffix_of(name)
    try:
        if suffix in TEXT_SUFFIXES + _LABEL_SUFFIXES:
            return content.decode("utf-8-sig")
        if suffix in JSON_SUFFIXES:
            return parse_row(content.decode("utf-8-sig"))
        if suffix in _PICKLE_SUFFIXES:
            return _plain(_NoClasses(io.BytesIO(content)).load())
        if suffix == ".npy":
            return _plain(np.load(io.BytesIO(content), allow_pickle=False).tolist())
        if suffix == ".pth":
            return _plain(torch.load(io.BytesIO(content), map_location="cpu", weights_only=True))
    except RowError:
        raise
    except UnicodeDecodeError:
        raise RowError("bad text", f"its .{name} file is not UTF-8") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise RowError("bad record", f"its .{name} file is not plain data ({type(error).__name__})") from None
    return content


def encode_pixels(pixels: torch.Tensor) -> bytes:
    """uint8 [3, height, width] as an uncompressed image file."""
    file = io.BytesIO()
    Image.fromarray(pixels.permute(1, 2, 0).contiguous().numpy()).save(file, "PPM")
    return file.getvalue()


class _NoClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise RowError("refused pickle", f"a pickle names {module}.{name}, and only plain lists and bytes are read")


def _plain(value: Any, depth: int = 0, budget: Iterator[int] | None = None) -> Any:
    """What JSON could hold, and bytes. A small pickle can refer to itself, or to one list a billion times."""
    budget = budget or iter(range(MAX_ROW_VALUES))
    if next(budget, None) is None:
        raise row_too_large()
    if depth > MAX_NESTING:
        raise row_too_deep()
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1, budget) for item in value]
    if isinstance(value, dict):
        return {str(key): _plain(item, depth + 1, budget) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return _plain(value.tolist(), depth, budget) if value.ndim < 2 else _tensor_image(value.detach())
    return value


def _tensor_image(image: torch.Tensor) -> bytes:
    if image.is_floating_point() and image.min() >= 0 and image.max() <= 1:  # as Energon's decoder gives them
        image = (image * 255).round().to(torch.uint8)
    if image.ndim != 3 or image.shape[0] not in (1, 3) or image.dtype != torch.uint8:
        raise RowError("bad media", "a tensor is not an image: [3, height, width], in uint8 or from 0 to 1")
    return encode_pixels(image.expand(3, -1, -1))
