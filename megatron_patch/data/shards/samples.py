"""One row to its samples: read it, find its media and decode them fully. This is the workers' job."""

import functools
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import check_image, open_image, upright_turn
from megatron_patch.data.media.limits import MAX_FRAMES
from megatron_patch.data.media.video import check_video
from megatron_patch.data.record import ImageEntry, Record, RegionTask, Settings, VideoEntry
from megatron_patch.data.shards.format import RECORD_MEMBER
from megatron_patch.data.shards.tars import MediaFile, TarSample, tar_sample
from megatron_patch.data.sources.coordinates import Rotation
from megatron_patch.data.sources.dialects import read_row, take_id
from megatron_patch.data.sources.draft import Draft, Location, VideoRef
from megatron_patch.data.sources.fields import Fields
from megatron_patch.data.sources.finishing import Origin, finish_record
from megatron_patch.data.sources.internvl import follow_row_rules
from megatron_patch.data.sources.json_text import parse_row
from megatron_patch.data.sources.media_fields import VIDEO_SUFFIXES
from megatron_patch.data.sources.media_files import MediaFinder, frames_in
from megatron_patch.data.sources.remarks import typed_control_tokens
from megatron_patch.data.sources.row import MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, Row, RowError

CHECKS_REMEMBERED = 4096  #: files; rows about the same image or video are mostly neighbours

Members = dict[str, bytes | MediaFile]


class Task(NamedTuple):
    source: int  #: an index into the list of sources
    number: int  #: of the row, counted from 1
    row: Row


@dataclass(frozen=True)
class Outcome:
    id: str | None
    samples: Sequence[TarSample] = ()
    unused_fields: Sequence[str] = ()
    typed_tokens: Sequence[str] = ()
    is_document: bool = False
    error: RowError | None = None
    changes: Mapping[str, int] = field(default_factory=dict)  #: counts of what was clipped, turned or left out
    regions: int = 0
    split: str | None = None  #: if the row names one
    format_version: int = 1


class _Checked(NamedTuple):
    suffix: str
    width: int
    height: int
    frames: int = 1
    fps: float | None = None
    rotation: Rotation = None


class SampleMaker:
    def __init__(
        self,
        sources: Sequence[tuple[Path, MediaFinder]],
        as_regions: bool = False,
        region_task: RegionTask | None = None,
        needs_answers: bool = True,
    ) -> None:
        self._sources, self._as_regions, self._region_task = sources, as_regions, region_task
        self._needs_answers = needs_answers
        self._check_file = functools.lru_cache(CHECKS_REMEMBERED)(_check)

    def __call__(self, task: Task) -> Outcome:
        path, finder = self._sources[task.source]
        content, row_id = task.row.content, task.row.id
        changes: Counter[str] = Counter()
        try:
            if isinstance(content, RowError):
                raise content
            row = Fields(parse_row(content) if isinstance(content, str) else content, "the row")
            row.needs_answer = self._needs_answers
            row_id = take_id(row)
            origin = (row_id or str(task.number), path.name.encode(errors="replace").decode(), task.number)
            if task.row.settings:
                follow_row_rules(row, changes)
            drafts = read_row(row, self._as_regions)
            records, samples = [], []
            for index, draft in enumerate(drafts):
                members: Members = {}
                record = self._record(draft, origin, finder, members, changes)
                if any(kept.container and video.fps for kept, video in zip(record.videos, draft.videos, strict=True)):
                    row.unused.add("fps")
                region_task = record.task and (self._region_task or record.task)
                records.append(replace(record, settings=task.row.settings or Settings(), task=region_task))
                key = f"{task.source:03d}-{task.number:09d}-{index}"
                samples.append(tar_sample(key, {RECORD_MEMBER: _stored(records[-1]), **members}))
        except RowError as error:
            return Outcome(row_id, error=error)
        return Outcome(
            row_id,
            samples,
            unused_fields=sorted(row.unused),
            typed_tokens=sorted({token for draft in drafts for token in typed_control_tokens(draft)}),
            is_document=drafts[0].kind == "document",
            changes=+changes,
            regions=len(records[0].regions),
            split=drafts[0].split,
            format_version=max(record.format_version for record in records),
        )

    def _record(
        self, draft: Draft, origin: Origin, finder: MediaFinder, members: Members, changes: Counter[str]
    ) -> Record:
        try:
            images = [
                self._image(f"image{index}", finder.find(image.location), members)
                for index, image in enumerate(draft.images)
            ]
            videos = [self._video(f"video{index}", video, finder, members) for index, video in enumerate(draft.videos)]
        except OSError as error:
            raise RowError("unreadable media", f"{error.filename}: {error.strerror}. Check the file.") from None
        return finish_record(draft, origin, images, videos, changes)

    def _image(self, stem: str, found: Path | bytes, members: Members) -> tuple[ImageEntry, Rotation]:
        member, checked = self._add(stem, found, members, video=False)
        return ImageEntry(member, checked.width, checked.height), checked.rotation

    def _video(self, stem: str, video: VideoRef, finder: MediaFinder, members: Members) -> VideoEntry:
        frames: Sequence[Location | Path]
        if isinstance(video.location, tuple):
            frames = video.location
        elif isinstance(found := finder.find(video.location), Path) and found.is_dir():
            frames = frames_in(found)
        else:
            member, checked = self._add(stem, found, members, video=True)
            return VideoEntry((member,), True, checked.width, checked.height, checked.frames, checked.fps)
        if len(frames) > MAX_FRAMES:
            raise RowError(
                "unusable media", f"{_name(frames[0])} starts {len(frames):,} frames. Give at most {MAX_FRAMES:,}."
            )
        entries: list[ImageEntry] = []
        for index, frame in enumerate(frames):
            found = frame if isinstance(frame, Path) else finder.find(frame)
            entries.append(entry := self._image(f"{stem}_frame{index}", found, members)[0])
            if (entry.width, entry.height) != (entries[0].width, entries[0].height):
                raise RowError(
                    "unusable media",
                    f"{_name(found)} is {entry.width}x{entry.height}, but the video's first frame is "
                    f"{entries[0].width}x{entries[0].height}. Give frames of one size.",
                )
        names = tuple(entry.member for entry in entries)
        return VideoEntry(names, False, entries[0].width, entries[0].height, len(entries), video.fps)

    def _add(self, stem: str, found: Path | bytes, members: Members, video: bool) -> tuple[str, _Checked]:
        content = found if isinstance(found, bytes) else _media_file(found, video)
        try:
            checked = _check(content, video) if isinstance(content, bytes) else self._check_file(content, video)
        except MediaError as error:
            name = f"the embedded {stem}" if isinstance(found, bytes) else found
            raise RowError(f"media that {error.reason}", f"{name} {error}. Replace it, or remove the row.") from None
        members[stem + checked.suffix] = content
        return stem + checked.suffix, checked


def _stored(record: Record) -> bytes:
    try:
        return json.dumps(record.to_json(), ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise RowError("not UTF-8", f"the text holds {half}, which is half a character. Remove it.") from None


def _name(frame: Location | Path) -> str:
    return "an embedded frame" if isinstance(frame, bytes) else str(frame)[:300]


def _media_file(path: Path, video: bool) -> MediaFile:
    if not path.is_file():
        raise RowError("unusable media", f"{path} is not a file. Give the path of the image or video itself.")
    status, limit = path.stat(), MAX_VIDEO_BYTES if video else MAX_IMAGE_BYTES
    if status.st_size > limit:
        raise RowError("unusable media", f"{path} is larger than {limit >> 20:,} MiB. Shrink it, or cut it up.")
    return MediaFile(str(path), status.st_size, status.st_mtime_ns)


def _check(content: bytes | MediaFile, video: bool) -> _Checked:
    """Other readers pick a decoder by suffix, and some decoders unpickle, so a user's suffix is never just copied."""
    data = content if isinstance(content, bytes) else Path(content.path).read_bytes()
    if video:
        info = check_video(data)
        suffix = "" if isinstance(content, bytes) else Path(content.path).suffix.lower()
        return _Checked(suffix if suffix in VIDEO_SUFFIXES else ".bin", info.width, info.height, info.frames, info.fps)
    width, height = check_image(data)
    with open_image(data) as image:
        suffix = ".jpg" if image.format in ("JPEG", "MPO") else f".{image.format}".lower()
        untagged = image.format == "PNG" and "exif" not in image.info  # Pillow would decode it again to look
        return _Checked(suffix, width, height, rotation=None if untagged else upright_turn(image))
