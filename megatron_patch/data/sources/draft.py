"""A draft, and the fields in which a row names its media.

A draft is a record whose media are not yet found or decoded, and whose coordinates are still as the row has them.
"""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from megatron_patch.data.record import Payload, Turn
from megatron_patch.data.sources.fields import Fields, as_list, as_number, is_empty, show
from megatron_patch.data.sources.literals import unpack
from megatron_patch.data.sources.row import RowError

Location = str | bytes  #: a path or URI as the row gives it, or embedded bytes
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".jfif", ".ppm", ".pgm")
VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".flv", ".wmv", ".ts", ".gif")
BASE64_IMAGE = ("/9j/", "iVBORw0KGgo", "UklGR")  #: how JPEG, PNG and WebP files begin

_IMAGE_FIELDS = ("image", "images")
_VIDEO_FIELDS = ("video", "videos")
# Beside an embedded image these only say where it came from, so they count when the fields above are empty.
_IMAGE_PATH_FIELDS = (
    *("image_bytes", "image_base64", "image_path", "image_paths", "image_file"),
    *("img", "img_path", "jpg", "png", "image_url"),
)
_VIDEO_PATH_FIELDS = ("video_path", "video_paths", "video_file", "video_url")
_FILE_FIELDS = ("file_name", "file_names", "filename", "filepath", "file_path")
MEDIA_FIELDS = (*_IMAGE_FIELDS, *_VIDEO_FIELDS, *_IMAGE_PATH_FIELDS, *_VIDEO_PATH_FIELDS, *_FILE_FIELDS)
_NUMBERED_FIELD = re.compile(r"(image|video)_?\d+")
_MEDIA_NAME = re.compile(r"(image|img|photo|picture|video)s?_?(id|name|file_?name|file|path|ur[il]|list|data|b64)?s?")
_SEGMENT_FIELDS = (
    *("start", "end", "start_time", "end_time", "start_frame", "end_frame", "video_start", "video_end"),
    *("start_sec", "end_sec", "clip", "segment", "bound", "frame_indices", "frames_timestamp"),
)


@dataclass(frozen=True)
class ImageRef:
    location: Location


@dataclass(frozen=True)
class VideoRef:
    location: Location | tuple[Location, ...]  #: a file, a folder of frames, or the frames
    fps: float | None = None  #: of frames; a file knows its own
    clip: tuple[float, float] | None = None


@dataclass(frozen=True)
class Draft:
    kind: str
    turns: tuple[Turn, ...]
    images: tuple[ImageRef, ...] = ()
    videos: tuple[VideoRef, ...] = ()
    answers: tuple[str, ...] = ()
    answer_weights: tuple[float, ...] = ()
    payload: Payload | None = None
    normalised: bool = False  #: whether boxes and points run from 0 to 1
    stated_size: tuple[int, int] | None = None  #: the width and height that the row gives for its only image
    tools: tuple[str, ...] = ()


@dataclass(frozen=True)
class RowMedia:
    images: tuple[ImageRef, ...]
    videos: tuple[VideoRef, ...]


SLOWEST_RATE = 0.0001  #: frames a second; time positions grow with its inverse


def take_media(row: Fields) -> RowMedia:
    numbered = filter(_NUMBERED_FIELD.fullmatch, row.left)
    row.refuse(numbered, "media in an unknown field", "List them in `images` or `videos`, or name each with --image.")
    images = _filled(row.take(*_IMAGE_FIELDS)) or _filled(row.take_first(*_IMAGE_PATH_FIELDS))
    videos = _filled(row.take(*_VIDEO_FIELDS)) or _filled(row.take_first(*_VIDEO_PATH_FIELDS))
    if not images and not videos:
        if isinstance(row.left.get("frames"), list):
            videos = [row.take("frames")]
        for name in _file_fields(row):
            first = next(iter(_filled(row.column(name))), None) if row.has(name) else None
            if not images and _has_suffix(first, IMAGE_SUFFIXES):
                images = _filled(row.take(name))
            elif not videos and _has_suffix(first, VIDEO_SUFFIXES):
                videos = _filled(row.take(name))
    return RowMedia(tuple(image_ref(image, row) for image in images), _video_refs(videos, row))


def _file_fields(row: Fields) -> Sequence[str]:
    """As in the metadata of Hugging Face's image and video folders. Of several, some may be masks or targets."""
    prefixed = [name for name in row.left if name.endswith(("_file_name", "_file_names"))]
    return prefixed if len(prefixed) == 1 and not row.has(*_FILE_FIELDS) else _FILE_FIELDS


def take_named_media(row: Fields, columns: Sequence[str]) -> RowMedia:
    images, videos = list[Any](), list[Any]()
    for name in (column.strip().lower() for column in columns):
        for entry in _filled(unpack(row.column(name), name)):
            (videos if _is_video(entry, name) else images).append(entry)
        row.left.pop(name, None)
    return RowMedia(tuple(image_ref(image, row) for image in images), _video_refs(videos, row))


def _is_video(entry: Any, column: str) -> bool:
    path = entry.get("path") if isinstance(entry, dict) else entry
    if isinstance(entry, list) or column in (*_VIDEO_FIELDS, "frames"):
        return True
    return _has_suffix(path, VIDEO_SUFFIXES) or ("video" in column and not _has_suffix(path, IMAGE_SUFFIXES))


def image_ref(value: Any, parent: Fields) -> ImageRef:
    return ImageRef(_location(value, parent))


def video_ref(value: Any, parent: Fields) -> VideoRef:
    if isinstance(value, list):
        return VideoRef(tuple(_location(frame, parent) for frame in value))
    if isinstance(value, dict):  # XTuner gives the rate in the entry
        entry = parent.inner(value, "a media entry")
        (rated,) = with_rates((VideoRef(""),), entry)
        return replace(rated, location=_location(entry.left, parent))
    return VideoRef(_location(value, parent))


def with_rates(videos: tuple[VideoRef, ...], holder: Fields) -> tuple[VideoRef, ...]:
    """Applies the frame rate that a row or a content part gives: one for all its videos, or one for each."""
    rates = as_list(holder.take_first("processed_fps", "sample_fps", "fps", "video_fps", "frame_rate"))
    if not rates:
        return videos
    numbers = [as_number(rate, "the frame rate") for rate in rates]
    if len(numbers) not in (1, len(videos)) or min(numbers) < SLOWEST_RATE:
        raise RowError(
            "bad number", f"the frame rate is {show(rates)}. Give one of {SLOWEST_RATE} or more, or one for each video."
        )
    return tuple(replace(video, fps=video.fps or numbers[index % len(numbers)]) for index, video in enumerate(videos))


def refuse_segments(holder: Fields) -> None:
    holder.refuse(_SEGMENT_FIELDS, "video segment", "Give the row one video, and `clip: [start, end]` in seconds.")


def looks_like_media(value: Any) -> bool:
    first = next(iter(as_list(value)), None)
    if isinstance(first, str) and first.startswith(("['", '["')):  # a list of files in a table's cell
        first = first.rstrip("]'\"")
    if isinstance(first, dict):
        if first.get("type") in ("image", "video"):
            return True
        first = first.get("bytes") or first.get("path") or first.get("image") or first.get("video")
    if isinstance(first, str) and first.startswith(("data:image/", "data:video/", "{'bytes': b", *BASE64_IMAGE)):
        return True
    suffixes = (*IMAGE_SUFFIXES, ".mp4", ".avi", ".mov", ".mkv", ".webm", ".gif")
    return isinstance(first, bytes) or _has_suffix(first, suffixes)


def require_no_stray_media(row: Fields) -> None:
    """Keeps a row that seems to be about a picture from training as text alone."""
    says_text_only = not row.names.isdisjoint(_IMAGE_FIELDS + _VIDEO_FIELDS)
    for name, value in row.left.items():
        if looks_like_media(value) or (_MEDIA_NAME.fullmatch(name) and value is not False and not says_text_only):
            raise RowError(
                "media in an unknown field",
                f"`{name}` holds {show(value)}, but the row has no `image` or `video`. "
                f"If it holds the media, add --image {shlex.quote(name)} (for `train`, the key data.image). "
                f"Or remove `{name}` to train on the text alone.",
            )


def _video_refs(values: list[Any], row: Fields) -> tuple[VideoRef, ...]:
    if not values:
        return ()
    if all(_has_suffix(value, IMAGE_SUFFIXES) for value in values):  # the frames of one video
        values = [values]
    videos = tuple(video_ref(value, row) for value in values)
    if len(videos) == 1 and row.has("clip"):
        videos = (replace(videos[0], clip=_clip(row.take("clip"))),)
    return with_rates(videos, row)


def _clip(value: Any) -> tuple[float, float]:
    times = [as_number(time, "a time in `clip`") for time in value] if isinstance(value, list) else []
    if len(times) != 2 or times[0] >= times[1]:
        raise RowError("bad clip", f"`clip` is {show(value)}. Give a start and a later end, in seconds.")
    return times[0], times[1]


def _filled(value: Any) -> list[Any]:
    def is_blank(item: Any) -> bool:
        return is_empty(item) or (isinstance(item, dict) and all(map(is_empty, item.values())))

    return [item for item in as_list(value) if not is_blank(item)]


def _has_suffix(value: Any, suffixes: tuple[str, ...]) -> bool:
    return isinstance(value, str) and "\n" not in value and PurePath(value[-200:]).suffix.lower() in suffixes


def _location(value: Any, parent: Fields) -> Location:
    location = value
    if isinstance(value, dict):
        fields = parent.inner(value, "a media entry")
        refuse_segments(fields)
        location = fields.take_first("bytes", "path", "url")
        if not location and fields.has("data") and fields.take("type") in ("base64", None):  # Anthropic's form
            location = f"data:{fields.take('media_type') or 'image/png'};base64,{fields.take('data')}"
        for described in ("path", "image_wh"):
            fields.take(described)
        fields.finish("media.")
    if not isinstance(location, str | bytes) or not location:
        raise RowError("bad media entry", f"{show(value)} is not a path, a data URI or embedded bytes. Give one.")
    return location
