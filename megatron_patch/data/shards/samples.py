"""One row to its samples: read it, find its media and decode them fully. This is the workers' job."""

import json
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from megatron_patch.data.record import Record, Settings
from megatron_patch.data.shards.format import CHECKSUMS, RECORD_MEMBER, media_checksum
from megatron_patch.data.shards.media import MediaChecker, SampleMedia, digest_of, find_video
from megatron_patch.data.shards.tars import MediaFile, TarSample, tar_sample
from megatron_patch.data.sources.dataset_info import with_renamed
from megatron_patch.data.sources.dialects import read_row, take_id
from megatron_patch.data.sources.draft import Draft, Location
from megatron_patch.data.sources.fields import Fields
from megatron_patch.data.sources.finishing import all_turns, typed_control_tokens
from megatron_patch.data.sources.inputs import follow_row_rules
from megatron_patch.data.sources.json_files import parse_row
from megatron_patch.data.sources.media_files import MediaFinder
from megatron_patch.data.sources.reading import AS_THEY_ARE, Reading
from megatron_patch.data.sources.row import Row, RowError, Source, Stated
from megatron_patch.data.sources.splits import UNCLEAR, UNSTATED, settle, split_of_row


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
    split: Stated = Stated("train", UNSTATED)
    format_version: int = 0
    content: bytes = b""  #: a digest that equal rows share
    digests: Sequence[bytes] = ()  #: of its media
    files: Sequence[tuple[MediaFile, bytes]] = ()  #: that its media came from, with their digests
    ties: Sequence[bytes] = ()  #: rows with one in common stay in one split, as do rows with a medium in common
    kind: str = ""


class SampleMaker:
    def __init__(
        self,
        sources: Sequence[Source],
        reading: Reading = AS_THEY_ARE,
        *,
        as_kind: str | None = None,
        payload_task: str | None = None,
        needs_answers: bool = True,
        needs_split: bool = False,
    ) -> None:
        self._as_kind, self._payload_task, self._needs_answers = as_kind, payload_task, needs_answers
        self._needs_split = needs_split
        self._sources = [
            (source, MediaFinder(source, reading.media_roots, len(sources) > 1, partial(self._named, source)))
            for source in sources
        ]
        self._columns, self._checker = reading.columns, MediaChecker(reading.bit_depth)

    def __call__(self, job: ShardJob) -> Outcome:
        source, finder = self._sources[job.source]
        row_id, split = job.row.id, split_of(source, job.row, {})
        changes: Counter[str] = Counter()
        try:
            row = self._fields(source, job.row)
            row_id, split = take_id(row), split_of(source, job.row, row.left)
            if split.split == UNCLEAR and self._needs_split:
                raise RowError(
                    "unclear split",
                    f"the file is both for training and held out, {split.why}. Rename it, or give it alone "
                    f"as {source.path}#as=train, val or test.",
                )
            origin = (row_id or str(job.number), source.name, job.number)
            drafts = self._drafts(job.row, row, changes)
            samples, version = [], 0
            for index, draft in enumerate(drafts):
                media = SampleMedia()
                record = self._checker.record(draft, origin, finder, media, changes)
                if any(kept.container and video.fps for kept, video in zip(record.videos, draft.videos, strict=True)):
                    row.unused.add("fps")
                if record.payload and self._payload_task in record.payload.tasks:
                    record = replace(record, payload=record.payload.with_task(self._payload_task))
                version = max(version, record.format_version)
                stored = _stored(replace(record, settings=job.row.settings or Settings()))
                sums = CHECKSUMS.pack(zlib.crc32(stored), media_checksum(media.crcs))
                samples.append(tar_sample(_key(job, index), {RECORD_MEMBER: stored, **media.members}, sums))
        except RowError as error:
            return Outcome(row_id, error=error, split=split)
        return Outcome(
            row_id,
            samples,
            unused_fields=sorted(row.unused - {"split"}),
            typed_tokens=sorted({token for draft in drafts for token in typed_control_tokens(draft)}),
            is_document=drafts[0].kind == "document",
            changes=changes + _uses(record),
            payloads={record.payload.plural or record.kind: record.payload.count} if record.payload else {},
            split=split,
            format_version=version,
            content=content_digest(record, media.digests),
            digests=media.digests,  # a row's samples have the same media
            files=media.files,
            ties=_prompt_digest(record),
            kind=record.kind,
        )

    def timed(self, jobs: Sequence[ShardJob]) -> tuple[list[Outcome], float]:
        """A worker's job: several rows, and the seconds that they took."""
        start = time.perf_counter()
        return [self(job) for job in jobs], time.perf_counter() - start

    def named_files(self, job: ShardJob) -> Iterator[tuple[str, dict[str, Path]]]:
        """The keys of a row's samples, each with the files that can be found for its members. None is opened."""
        source, finder = self._sources[job.source]
        with suppress(RowError):
            for index, draft in enumerate(self._drafts(job.row, self._fields(source, job.row), Counter())):
                named: dict[str, Location | Path] = {f"image{n}": each.location for n, each in enumerate(draft.images)}
                for number, video in enumerate(draft.videos):
                    with suppress(RowError, OSError):
                        found = find_video(video, finder, Counter())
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
                for draft in self._drafts(read, self._fields(source, read), Counter()):
                    yield from (image.location for image in draft.images)
                    for video in draft.videos:
                        yield from video.location if isinstance(video.location, tuple) else [video.location]

    def _fields(self, source: Source, read: Row) -> Fields:
        content = read.content
        if isinstance(content, RowError):
            raise content
        value = parse_row(content) if isinstance(content, str) else content
        row = Fields(with_renamed(value, source.renamed), "the row")
        row.needs_answer = self._needs_answers
        return row

    def _drafts(self, read: Row, row: Fields, changes: Counter[str]) -> Sequence[Draft]:
        if read.settings:
            follow_row_rules(row, changes)
        return read_row(row, self._as_kind, self._columns, changes)


def _uses(record: Record) -> Counter[str]:
    """For the report."""
    uses = Counter({"rows that define tools": int(bool(record.tools))})
    for turn in all_turns(record):
        uses["tool calls"] += len(turn.calls)
        uses["tool results"] += turn.role == "tool"
        uses["answers that are shown but not trained"] += turn.context
        uses["answers with a weight other than 0 or 1, or with several"] += turn.is_weighted
    return uses


def _prompt_digest(record: Record) -> list[bytes]:
    """Of a question without media, to which several rows may give other branches."""
    is_prompt = record.payload and record.payload.own_turns and any(turn.role == "user" for turn in record.turns)
    return [digest_of(ascii(record.turns).encode())] if is_prompt and not (record.images or record.videos) else []


def content_digest(record: Record, media: Iterable[bytes]) -> bytes:
    """Of what a sample says and shows, whatever its id and its place. `media` are digests."""
    said = (record.tools, record.turns, record.answers, record.payload)
    return digest_of(b"".join([ascii(said).encode(), *media]))


def split_of(source: Source, read: Row, fields: Mapping[str, Any]) -> Stated:
    if source.used_as:
        return Stated(source.used_as, "as asked")
    return settle(split_of_row(read, fields), source.split)


def _key(job: ShardJob, index: int) -> str:
    return f"{job.source:03d}-{job.number:09d}-{index}"


def _stored(record: Record) -> bytes:
    try:
        return json.dumps(record.to_json(), ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise RowError("not UTF-8", f"the text holds {half}, which is half a character. Remove it.") from None
