"""Samples that other programs wrote: each becomes a record as it is read, with its sizes measured on the spot."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from megatron_patch.data.datasets.decoding import Files, encode_pixels, plain
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import open_image, upright_turn
from megatron_patch.data.media.limits import check_frame_count
from megatron_patch.data.media.pixels import image_tensor
from megatron_patch.data.media.video import check_video
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.coordinates import Rotation
from megatron_patch.data.sources.dialects import read_row
from megatron_patch.data.sources.draft import Draft, Location
from megatron_patch.data.sources.fields import Fields
from megatron_patch.data.sources.finishing import finish_record
from megatron_patch.data.sources.row import RowError

#: From a sample's key and files to its drafts, with every medium embedded. Raises RowError or Skip.
type ReadSample = Callable[[str, Files], Sequence[Draft]]

_KEEPS_SIDES = (None, Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.ROTATE_180)


@dataclass(frozen=True)
class ForeignFormat:
    read: ReadSample
    settings: str  #: whatever decides how `read` reads
    swap_red_blue: bool | None = False  #: None is for looking at both readings
    record_files = None

    @property
    def identity(self) -> str:
        return f"{self.settings}/{bool(self.swap_red_blue)}"

    def record(self, key: str, files: Files, origin: tuple[str, str, int]) -> Record:
        with skipping(origin[0]):
            return self._record(_as_one(self.read(key, files)), origin)

    def members(self, key: str, files: Files) -> Files:
        members: dict[str, bytes] = {}
        _name_media(_as_one(self.read(key, files)), members)
        if self.swap_red_blue is None:
            return EitherReading(members)
        return _Swapped(members) if self.swap_red_blue else members

    def _record(self, draft: Draft, origin: tuple[str, str, int]) -> Record:
        members: dict[str, bytes] = {}
        image_names, video_names = _name_media(draft, members)
        images = [_measured(name, members[name]) for name in image_names]
        videos = []
        for video, names in zip(draft.videos, video_names, strict=True):
            if isinstance(video.location, tuple):
                check_frame_count(len(names))
                first, _ = _measured(names[0], members[names[0]])
                videos.append(VideoEntry(names, False, first.width, first.height, len(names), video.fps))
            else:
                info = check_video(members[names[0]])
                videos.append(VideoEntry(names, True, info.width, info.height, info.frames, info.fps))
        return finish_record(draft, origin, images, videos, Counter())


def record_of_row(row: Any, origin: tuple[str, str, int], swap_red_blue: bool = False) -> tuple[Record, Files]:
    """A row of any dialect, with its media embedded, as a record and its members. Raises Skip."""
    with skipping(origin[0]):
        drafts = read_row(Fields(plain(row), "the sample"))
    form = ForeignFormat(lambda key, files: drafts, "row", swap_red_blue)
    return form.record("", {}, origin), form.members("", {})


@contextmanager
def skipping(place: str) -> Iterator[None]:
    """What would reject a row in sharding skips a sample that is read in place."""
    try:
        yield
    except RowError as error:
        raise Skip(error.cause.replace(" ", "_"), f"{place}: {error.detail.rstrip('.')}") from None
    except MediaError as error:
        raise Skip("bad_media", f"{place}: a file {error}") from None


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


def _measured(name: str, data: bytes) -> tuple[ImageEntry, Rotation]:
    with open_image(data) as image:
        if image.format == "TIFF":
            image.load()  # which turns it
        rotation = upright_turn(image)
        width, height = image.size if rotation in _KEEPS_SIDES else (image.height, image.width)
        return ImageEntry(name, width, height), rotation


class EitherReading(dict[str, bytes]):
    """Media as they are stored, of which nobody has said whether red and blue are swapped."""

    def swapped(self) -> Files:
        return _Swapped(self)


class _Swapped(Mapping[str, bytes]):
    """Decodes on demand, since only some of a video's frames are used."""

    def __init__(self, images: Files) -> None:
        self._images = images

    def __getitem__(self, name: str) -> bytes:
        return encode_pixels(image_tensor(self._images[name]).flip(0))

    def __contains__(self, name: object) -> bool:
        return name in self._images

    def __iter__(self) -> Iterator[str]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)
