"""Samples that other programs wrote: each is decoded and becomes a record as it is read. Nothing in a file can run."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from megatron_patch.data.media.depth import choose_depth
from megatron_patch.data.media.errors import MediaError, check_frame_count, check_size
from megatron_patch.data.media.image import SIDEWAYS, check_image, open_image, upright_rgb, upright_turn
from megatron_patch.data.media.pixels import from_pillow, image_tensor
from megatron_patch.data.media.video import check_video
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.dialects import read_row
from megatron_patch.data.sources.draft import IMAGE_SUFFIXES, Draft, Location
from megatron_patch.data.sources.fields import Fields
from megatron_patch.data.sources.finishing import Origin, Rotation, finish_record
from megatron_patch.data.sources.json_files import parse_row
from megatron_patch.data.sources.row import (
    MAX_IMAGE_BYTES,
    MAX_NESTING,
    MAX_ROW_SIZE,
    MAX_ROW_VALUES,
    MAX_VIDEO_BYTES,
    RowError,
    row_too_deep,
    row_too_large,
    unpickle,
)

#: From a sample's key and files to its drafts, with every medium embedded. Raises RowError or Skip.
type ReadSample = Callable[[str, Files], Sequence[Draft]]

type Files = Mapping[str, bytes]  #: of one sample, by what follows the key's dot, such as "jpg" or "0.png"

TEXT_SUFFIXES = (".txt", ".text", ".transcript")
JSON_SUFFIXES = (".json", ".jsn")
_LABEL_SUFFIXES = (".cls", ".cls2", ".index", ".inx", ".id")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pyd", ".jpgs", ".pngs", ".videos", ".mp4s", ".mp3s", ".wavs")


@dataclass(frozen=True)
class ForeignFormat:
    read: ReadSample
    settings: str  #: whatever decides how `read` reads
    swap_red_blue: bool | None = False  #: None is for looking at both readings
    bit_depth: int | None = None  #: of 16-bit images that do not state theirs
    record_files = None

    @property
    def identity(self) -> str:
        return f"{self.settings}/{bool(self.swap_red_blue)}" + (f"/{self.bit_depth}" if self.bit_depth else "")

    def record(self, key: str, files: Files, origin: Origin) -> Record:
        with skipping(origin[0]):
            return self._record(_as_one(self.read(key, files)), origin)

    def members(self, key: str, files: Files) -> Files:
        members: dict[str, bytes] = {}
        draft = _as_one(self.read(key, files))
        _name_media(draft, members)
        if self.swap_red_blue is False:
            return members
        swapped = _Swapped(members, self._record(draft, (key, "", 0)).bit_depths)
        return swapped if self.swap_red_blue else EitherReading(members, swapped)

    def _record(self, draft: Draft, origin: Origin) -> Record:
        members: dict[str, bytes] = {}
        image_names, video_names = _name_media(draft, members)
        images = [_measured(name, [members[name]], self.bit_depth) for name in image_names]
        videos = []
        for video, names in zip(draft.videos, video_names, strict=True):
            if isinstance(video.location, tuple):
                check_frame_count(len(names))
                first, _ = _measured(names[0], [members[name] for name in names], self.bit_depth)
                entry = VideoEntry(names, False, first.width, first.height, len(names), video.fps)
                videos.append(replace(entry, bit_depth=first.bit_depth))
            else:
                videos.append(check_video(members[names[0]]).entry(names[0]))
        return finish_record(draft, origin, images, videos, Counter())


def record_of_row(
    row: Any, origin: Origin, swap_red_blue: bool = False, bit_depth: int | None = None
) -> tuple[Record, Files]:
    """A row of any dialect, with its media embedded, as a record and its members. Raises Skip."""
    with skipping(origin[0]):
        drafts = read_row(Fields(plain(row), "the sample"))
    form = ForeignFormat(lambda key, files: drafts, "row", swap_red_blue, bit_depth)
    return form.record("", {}, origin), form.members("", {})


@contextmanager
def skipping(place: str) -> Iterator[None]:
    """What would reject a row in sharding skips a sample that is read in place."""
    try:
        yield
    except RowError as error:
        raise Skip(error.cause.replace(" ", "_"), f"{place}: {error.detail.rstrip('.')}") from None
    except MediaError as error:
        raise Skip("bad_media", f"{place}: a file {error}" + (f". {error.remedy}" if error.remedy else "")) from None


def _as_one(drafts: Sequence[Draft]) -> Draft:
    """A sample has one place in the order, so of several captions one is drawn for each pass."""
    if len(drafts) == 1:
        return drafts[0]
    captions = []
    for draft in drafts:
        slot, caption, *rest = draft.turns[0].parts
        if rest or not isinstance(slot, Slot) or not isinstance(caption, str):
            raise RowError("ambiguous row", "one of several captions marks the image's place. Remove the marker.")
        captions.append(caption)
    return replace(drafts[0], turns=(Turn("assistant", (slot,)),), answers=tuple(captions))


def _name_media(draft: Draft, members: dict[str, bytes]) -> tuple[list[str], list[tuple[str, ...]]]:
    """Fills `members`, and returns the name of each image and the names of each video."""

    def add(location: Location) -> str:
        if not isinstance(location, bytes):
            raise RowError("missing media", f"it names {location[:200]}, which is not among its files")
        members[name := f"media{len(members)}"] = location
        return name

    frames = [video.location if isinstance(video.location, tuple) else (video.location,) for video in draft.videos]
    return [add(image.location) for image in draft.images], [tuple(map(add, video)) for video in frames]


def _measured(name: str, frames: Sequence[bytes], bit_depth: int | None) -> tuple[ImageEntry, Rotation]:
    """An image, or the first of a video's frames. The others are only opened if it has 16 bits, to share its depth."""
    first = check_image(frames[0], bit_depth)
    depth = choose_depth([first, *(check_image(frame, bit_depth) for frame in frames[1:] if first)], bit_depth)
    with open_image(frames[0]) as image:
        if image.format == "TIFF":
            image.load()  # which turns it
        rotation = upright_turn(image)
        width, height = image.size[::-1] if rotation in SIDEWAYS else image.size
        return ImageEntry(name, width, height, depth), rotation


class EitherReading(dict[str, bytes]):
    """Media as they are stored, of which nobody has said whether red and blue are swapped."""

    def __init__(self, members: Files, swapped: Files) -> None:
        super().__init__(members)
        self.swapped = swapped


class _Swapped(Mapping[str, bytes]):
    """Decodes on demand, since only some of a video's frames are used."""

    def __init__(self, images: Files, bit_depths: Mapping[str, int]) -> None:
        self._images, self._bit_depths = images, bit_depths

    def __getitem__(self, name: str) -> bytes:
        return encode_pixels(image_tensor(self._images[name], self._bit_depths.get(name)).flip(0))

    def __contains__(self, name: object) -> bool:
        return name in self._images

    def __iter__(self) -> Iterator[str]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)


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
            return _pillow_image(value)
        if isinstance(value, torch.Tensor) and value.ndim >= 2:
            return _tensor_image(value.detach())
        if isinstance(value, torch.Tensor | np.ndarray):
            if math.prod(max(side, 1) for side in value.shape) > MAX_ROW_VALUES:
                raise row_too_large()
            return self.of(value.tolist(), depth)
        return value


def _pillow_image(image: Image.Image) -> bytes:
    if not image.mode.startswith("I"):
        return encode_pixels(from_pillow(upright_rgb(image)))
    file = io.BytesIO()  # with all its bits, so that their depth is judged as a file's is
    ImageOps.exif_transpose(image).save(file, "TIFF")
    return file.getvalue()


def _tensor_image(image: torch.Tensor) -> bytes:
    check_size(image.shape[-1], image.shape[-2])
    is_picture = image.ndim == 3 and image.shape[0] in (1, 3)
    if is_picture and image.is_floating_point() and image.min() >= 0 and image.max() <= 1:  # as Energon decodes
        image = (image * 255).round().to(torch.uint8)
    if not is_picture or image.dtype != torch.uint8:
        raise RowError("bad media", "a tensor is not an image: [3, height, width], in uint8 or from 0 to 1")
    return encode_pixels(image.expand(3, -1, -1))
