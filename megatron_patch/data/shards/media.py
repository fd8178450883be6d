"""Finds a sample's media, and decodes them fully, so that its record can give their sizes."""

import functools
import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from megatron_patch.data.media.depth import Levels, choose_depth
from megatron_patch.data.media.errors import MAX_FRAMES, MediaError
from megatron_patch.data.media.image import check_image, decode_image, open_image, upright_turn
from megatron_patch.data.media.video import VideoInfo, check_video
from megatron_patch.data.record import ImageEntry, Record, VideoEntry
from megatron_patch.data.shards.tars import MediaFile
from megatron_patch.data.sources.draft import VIDEO_SUFFIXES, Draft, Location, VideoRef
from megatron_patch.data.sources.finishing import Origin, Rotation, finish_record
from megatron_patch.data.sources.media_files import MediaFinder, frames_in
from megatron_patch.data.sources.row import MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, RowError

CHECKS_REMEMBERED = 4096  #: files; rows about the same image or video are mostly neighbours


class _Checked(NamedTuple):
    digest: bytes
    crc: int
    suffix: str
    width: int
    height: int
    video: VideoInfo | None = None
    rotation: Rotation = None
    levels: Levels | None = None


@dataclass
class SampleMedia:
    """Those of one sample."""

    members: dict[str, bytes | MediaFile] = field(default_factory=dict)
    crcs: dict[str, int] = field(default_factory=dict)
    digests: list[bytes] = field(default_factory=list)
    files: list[tuple[MediaFile, bytes]] = field(default_factory=list)


class MediaChecker:
    def __init__(self, bit_depth: int | None) -> None:
        self._bit_depth = bit_depth
        self._check_file = functools.lru_cache(CHECKS_REMEMBERED)(_check)

    def record(
        self, draft: Draft, origin: Origin, finder: MediaFinder, media: SampleMedia, changes: Counter[str]
    ) -> Record:
        try:
            images = [
                self._image(f"image{index}", finder.find(image.location, changes), media)
                for index, image in enumerate(draft.images)
            ]
            videos = [
                self._video(f"video{index}", video, finder, media, changes) for index, video in enumerate(draft.videos)
            ]
        except OSError as error:
            raise RowError("unreadable media", f"{error.filename}: {error.strerror}. Check the file.") from None
        if draft.payload:
            draft.payload.check_images(media.digests[: len(images)])
        return finish_record(draft, origin, images, videos, changes)

    def _image(self, stem: str, found: Path | bytes, media: SampleMedia) -> tuple[ImageEntry, Rotation]:
        member, checked = self._add(stem, found, media, video=False)
        with _rejecting(stem, found):
            depth = choose_depth([checked.levels], self._bit_depth)
        return ImageEntry(member, checked.width, checked.height, depth), checked.rotation

    def _video(
        self, stem: str, video: VideoRef, finder: MediaFinder, media: SampleMedia, changes: Counter[str]
    ) -> VideoEntry:
        frames = find_video(video, finder, changes)
        if isinstance(frames, Path | bytes):
            member, checked = self._add(stem, frames, media, video=True)
            assert checked.video
            return checked.video.entry(member)
        if isinstance(frames[0], Path):  # a folder, which may gain or lose frames
            media.files.append((MediaFile.at(frames[0].parent), digest_of_frames(frames)))
        if len(frames) > MAX_FRAMES:
            raise RowError(
                "unusable media", f"{_name(frames[0])} starts {len(frames):,} frames. Give at most {MAX_FRAMES:,}."
            )
        names: list[str] = []
        entries: list[_Checked] = []
        for index, frame in enumerate(frames):
            found = frame if isinstance(frame, Path) else finder.find(frame, changes)
            name, entry = self._add(f"{stem}_frame{index}", found, media, video=False)
            names.append(name)
            entries.append(entry)
            if (entry.width, entry.height) != (entries[0].width, entries[0].height):
                raise RowError(
                    "unusable media",
                    f"{_name(found)} is {entry.width}x{entry.height}, but the video's first frame is "
                    f"{entries[0].width}x{entries[0].height}. Give frames of one size.",
                )
        with _rejecting(stem, found):
            depth = choose_depth((entry.levels for entry in entries), self._bit_depth)
        return VideoEntry(tuple(names), False, entry.width, entry.height, len(names), video.fps, bit_depth=depth)

    def _add(self, stem: str, found: Path | bytes, media: SampleMedia, video: bool) -> tuple[str, _Checked]:
        content = found if isinstance(found, bytes) else _media_file(found, video)
        with _rejecting(stem, found):
            checked = (_check if isinstance(content, bytes) else self._check_file)(content, video, self._bit_depth)
        media.members[stem + checked.suffix], media.crcs[stem + checked.suffix] = content, checked.crc
        media.digests.append(checked.digest)
        if isinstance(content, MediaFile):
            media.files.append((content, checked.digest))
        return stem + checked.suffix, checked


@contextmanager
def _rejecting(stem: str, found: Path | bytes) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        name = f"the embedded {stem}" if isinstance(found, bytes) else found
        remedy = error.remedy or "Replace it, or remove the row"
        raise RowError(f"media that {error.reason}", f"{name} {error}. {remedy}.") from None


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def digest_of_frames(frames: Sequence[Location | Path]) -> bytes:
    """Of the names in a folder."""
    return digest_of(ascii([Path(str(frame)).name for frame in frames]).encode())


def find_video(video: VideoRef, finder: MediaFinder, changes: Counter[str]) -> Path | bytes | Sequence[Location | Path]:
    """A container, or the frames."""
    if isinstance(video.location, tuple):
        return video.location
    found = finder.find(video.location, changes)
    return frames_in(found) if isinstance(found, Path) and found.is_dir() else found


def _name(frame: Location | Path) -> str:
    return "an embedded frame" if isinstance(frame, bytes) else str(frame)[:300]


def _media_file(path: Path, video: bool) -> MediaFile:
    if not path.is_file():
        raise RowError("unusable media", f"{path} is not a file. Give the path of the image or video itself.")
    file, limit = MediaFile.at(path), MAX_VIDEO_BYTES if video else MAX_IMAGE_BYTES
    if file.size > limit:
        raise RowError("unusable media", f"{path} is larger than {limit >> 20:,} MiB. Shrink it, or cut it up.")
    return file


def _check(content: bytes | MediaFile, video: bool, bit_depth: int | None) -> _Checked:
    """Other readers pick a decoder by suffix, and some decoders unpickle, so a user's suffix is never just copied."""
    data = content if isinstance(content, bytes) else Path(content.path).read_bytes()
    sums = digest_of(data), zlib.crc32(data)
    if video:
        info = check_video(data)
        suffix = "" if isinstance(content, bytes) else Path(content.path).suffix.lower()
        suffix = suffix if suffix in VIDEO_SUFFIXES else ".bin"
        return _Checked(*sums, suffix, info.width, info.height, info)
    width, height = decode_image(data).size
    levels = check_image(data, bit_depth)
    with open_image(data) as image:
        suffix = ".jpg" if image.format in ("JPEG", "MPO") else f".{image.format}".lower()
        untagged = image.format == "PNG" and "exif" not in image.info  # Pillow would decode it again to look
        return _Checked(*sums, suffix, width, height, rotation=None if untagged else upright_turn(image), levels=levels)
