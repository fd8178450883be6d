"""One row to its samples: read it, find its media and decode them fully. This is the workers' job."""

import functools
import hashlib
import json
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from megatron_patch.data.media.errors import MAX_FRAMES, MediaError
from megatron_patch.data.media.image import decode_image, open_image, upright_turn
from megatron_patch.data.media.video import check_video
from megatron_patch.data.record import ImageEntry, Record, Settings, VideoEntry
from megatron_patch.data.shards.format import CHECKSUMS, RECORD_MEMBER, media_checksum
from megatron_patch.data.shards.tars import MediaFile, TarSample, tar_sample
from megatron_patch.data.sources.dialects import read_row, take_id
from megatron_patch.data.sources.draft import VIDEO_SUFFIXES, Draft, Location, VideoRef
from megatron_patch.data.sources.fields import Fields
from megatron_patch.data.sources.finishing import Origin, Rotation, finish_record, typed_control_tokens
from megatron_patch.data.sources.inputs import follow_row_rules
from megatron_patch.data.sources.json_files import parse_row
from megatron_patch.data.sources.media_files import MediaFinder, frames_in
from megatron_patch.data.sources.row import MAX_IMAGE_BYTES, MAX_VIDEO_BYTES, Row, RowError, Source

CHECKS_REMEMBERED = 4096  #: files; rows about the same image or video are mostly neighbours


class ShardJob(NamedTuple):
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
    payloads: Mapping[str, int] = field(default_factory=dict)  #: by kind of record, how many things it holds
    split: str | None = None  #: if the row names one
    digests: Sequence[bytes] = ()  #: of its media
    files: Sequence[tuple[MediaFile, bytes]] = ()  #: that its media came from, with their digests


class _Checked(NamedTuple):
    digest: bytes
    crc: int
    suffix: str
    width: int
    height: int
    frames: int = 1
    fps: float | None = None
    rotation: Rotation = None


@dataclass
class _Media:
    """Those of one sample."""

    members: dict[str, bytes | MediaFile] = field(default_factory=dict)
    crcs: dict[str, int] = field(default_factory=dict)
    digests: list[bytes] = field(default_factory=list)
    files: list[tuple[MediaFile, bytes]] = field(default_factory=list)


class SampleMaker:
    def __init__(
        self,
        sources: Sequence[Source],
        media_roots: Sequence[Path] = (),
        *,
        as_kind: str | None = None,
        payload_task: str | None = None,
        needs_answers: bool = True,
    ) -> None:
        self._as_kind, self._payload_task, self._needs_answers = as_kind, payload_task, needs_answers
        self._sources = [
            (source.path, MediaFinder(source, media_roots, len(sources) > 1, functools.partial(self._named, source)))
            for source in sources
        ]
        self._check_file = functools.lru_cache(CHECKS_REMEMBERED)(_check)

    def __call__(self, job: ShardJob) -> Outcome:
        path, finder = self._sources[job.source]
        row_id = job.row.id
        changes: Counter[str] = Counter()
        try:
            row = self._fields(job.row)
            row_id = take_id(row)
            origin = (row_id or str(job.number), path.name.encode(errors="replace").decode(), job.number)
            drafts = self._drafts(job.row, row, changes)
            samples = []
            for index, draft in enumerate(drafts):
                media = _Media()
                record = self._record(draft, origin, finder, media, changes)
                if any(kept.container and video.fps for kept, video in zip(record.videos, draft.videos, strict=True)):
                    row.unused.add("fps")
                if record.payload and self._payload_task in record.payload.tasks:
                    record = replace(record, payload=record.payload.with_task(self._payload_task))
                stored = _stored(replace(record, settings=job.row.settings or Settings()))
                sums = CHECKSUMS.pack(zlib.crc32(stored), media_checksum(media.crcs))
                samples.append(tar_sample(_key(job, index), {RECORD_MEMBER: stored, **media.members}, sums))
        except RowError as error:
            return Outcome(row_id, error=error)
        return Outcome(
            row_id,
            samples,
            unused_fields=sorted(row.unused),
            typed_tokens=sorted({token for draft in drafts for token in typed_control_tokens(draft)}),
            is_document=drafts[0].kind == "document",
            changes=+changes,
            payloads={record.kind: record.payload.count} if record.payload else {},
            split=drafts[0].split,
            digests=media.digests,  # a row's samples have the same media
            files=media.files,
        )

    def timed(self, jobs: Sequence[ShardJob]) -> tuple[list[Outcome], float]:
        """A worker's job: several rows, and the seconds that they took."""
        start = time.perf_counter()
        return [self(job) for job in jobs], time.perf_counter() - start

    def named_files(self, job: ShardJob) -> Iterator[tuple[str, dict[str, Path]]]:
        """The keys of a row's samples, each with the files that can be found for its members. None is opened."""
        finder = self._sources[job.source][1]
        with suppress(RowError):
            for index, draft in enumerate(self._drafts(job.row, self._fields(job.row), Counter())):
                named: dict[str, Location | Path] = {f"image{n}": each.location for n, each in enumerate(draft.images)}
                for number, video in enumerate(draft.videos):
                    with suppress(RowError, OSError):
                        found = _find_video(video, finder, Counter())
                        if isinstance(found, Path | bytes):
                            named[f"video{number}"] = found
                        else:
                            named |= {f"video{number}_frame{n}": frame for n, frame in enumerate(found)}
                files = {}
                for stem, location in named.items():
                    with suppress(RowError):
                        files[stem] = location if isinstance(location, Path) else finder.find(location, Counter())
                yield _key(job, index), {stem: file for stem, file in files.items() if isinstance(file, Path)}

    def _named(self, source: Source) -> Iterator[Location]:
        for read in source.reread():
            with suppress(RowError):
                for draft in self._drafts(read, self._fields(read), Counter()):
                    yield from (image.location for image in draft.images)
                    for video in draft.videos:
                        yield from video.location if isinstance(video.location, tuple) else [video.location]

    def _fields(self, read: Row) -> Fields:
        content = read.content
        if isinstance(content, RowError):
            raise content
        row = Fields(parse_row(content) if isinstance(content, str) else content, "the row")
        row.needs_answer = self._needs_answers
        return row

    def _drafts(self, read: Row, row: Fields, changes: Counter[str]) -> Sequence[Draft]:
        if read.settings:
            follow_row_rules(row, changes)
        return read_row(row, self._as_kind)

    def _record(
        self, draft: Draft, origin: Origin, finder: MediaFinder, media: _Media, changes: Counter[str]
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
        return finish_record(draft, origin, images, videos, changes)

    def _image(self, stem: str, found: Path | bytes, media: _Media) -> tuple[ImageEntry, Rotation]:
        member, checked = self._add(stem, found, media, video=False)
        return ImageEntry(member, checked.width, checked.height), checked.rotation

    def _video(
        self, stem: str, video: VideoRef, finder: MediaFinder, media: _Media, changes: Counter[str]
    ) -> VideoEntry:
        frames = _find_video(video, finder, changes)
        if isinstance(frames, Path | bytes):
            member, checked = self._add(stem, frames, media, video=True)
            return VideoEntry((member,), True, checked.width, checked.height, checked.frames, checked.fps)
        if isinstance(frames[0], Path):  # a folder, which may gain or lose frames
            media.files.append((MediaFile.at(frames[0].parent), digest_of_frames(frames)))
        if len(frames) > MAX_FRAMES:
            raise RowError(
                "unusable media", f"{_name(frames[0])} starts {len(frames):,} frames. Give at most {MAX_FRAMES:,}."
            )
        entries: list[ImageEntry] = []
        for index, frame in enumerate(frames):
            found = frame if isinstance(frame, Path) else finder.find(frame, changes)
            entries.append(entry := self._image(f"{stem}_frame{index}", found, media)[0])
            if (entry.width, entry.height) != (entries[0].width, entries[0].height):
                raise RowError(
                    "unusable media",
                    f"{_name(found)} is {entry.width}x{entry.height}, but the video's first frame is "
                    f"{entries[0].width}x{entries[0].height}. Give frames of one size.",
                )
        names = tuple(entry.member for entry in entries)
        return VideoEntry(names, False, entries[0].width, entries[0].height, len(entries), video.fps)

    def _add(self, stem: str, found: Path | bytes, media: _Media, video: bool) -> tuple[str, _Checked]:
        content = found if isinstance(found, bytes) else _media_file(found, video)
        try:
            checked = _check(content, video) if isinstance(content, bytes) else self._check_file(content, video)
        except MediaError as error:
            name = f"the embedded {stem}" if isinstance(found, bytes) else found
            raise RowError(f"media that {error.reason}", f"{name} {error}. Replace it, or remove the row.") from None
        media.members[stem + checked.suffix], media.crcs[stem + checked.suffix] = content, checked.crc
        media.digests.append(checked.digest)
        if isinstance(content, MediaFile):
            media.files.append((content, checked.digest))
        return stem + checked.suffix, checked


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def digest_of_frames(frames: Sequence[Location | Path]) -> bytes:
    """Of the names in a folder."""
    return digest_of(ascii([Path(str(frame)).name for frame in frames]).encode())


def _key(job: ShardJob, index: int) -> str:
    return f"{job.source:03d}-{job.number:09d}-{index}"


def _find_video(
    video: VideoRef, finder: MediaFinder, changes: Counter[str]
) -> Path | bytes | Sequence[Location | Path]:
    """A container, or the frames."""
    if isinstance(video.location, tuple):
        return video.location
    found = finder.find(video.location, changes)
    return frames_in(found) if isinstance(found, Path) and found.is_dir() else found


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
    file, limit = MediaFile.at(path), MAX_VIDEO_BYTES if video else MAX_IMAGE_BYTES
    if file.size > limit:
        raise RowError("unusable media", f"{path} is larger than {limit >> 20:,} MiB. Shrink it, or cut it up.")
    return file


def _check(content: bytes | MediaFile, video: bool) -> _Checked:
    """Other readers pick a decoder by suffix, and some decoders unpickle, so a user's suffix is never just copied."""
    data = content if isinstance(content, bytes) else Path(content.path).read_bytes()
    sums = digest_of(data), zlib.crc32(data)
    if video:
        info = check_video(data)
        suffix = "" if isinstance(content, bytes) else Path(content.path).suffix.lower()
        suffix = suffix if suffix in VIDEO_SUFFIXES else ".bin"
        return _Checked(*sums, suffix, info.width, info.height, info.frames, info.fps)
    width, height = decode_image(data).size
    with open_image(data) as image:
        suffix = ".jpg" if image.format in ("JPEG", "MPO") else f".{image.format}".lower()
        untagged = image.format == "PNG" and "exif" not in image.info  # Pillow would decode it again to look
        return _Checked(*sums, suffix, width, height, rotation=None if untagged else upright_turn(image))
