"""A draft and its measured media become a record."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from megatron_patch.data.record import ImageEntry, Record, VideoEntry
from megatron_patch.data.sources.coordinates import Rotation, fit_coordinates
from megatron_patch.data.sources.draft import Draft, VideoRef
from megatron_patch.data.sources.row import RowError

Origin = tuple[str, str, int]  #: a record's id, source and row


def finish_record(
    draft: Draft,
    origin: Origin,
    images: Sequence[tuple[ImageEntry, Rotation]],
    videos: Sequence[VideoEntry],
    changes: Counter[str],
) -> Record:
    entries = tuple(entry for entry, _ in images)
    draft = fit_coordinates(draft, entries, [rotation for _, rotation in images], changes)
    return Record(
        *origin,
        kind=draft.kind,
        turns=draft.turns,
        images=entries,
        videos=tuple(map(_with_clip, videos, draft.videos)),
        answers=draft.answers,
        answer_weights=draft.answer_weights,
        regions=draft.regions,
        task=draft.task,
        phrasing=draft.phrasing,
        absent=draft.absent,
    )


def _with_clip(entry: VideoEntry, video: VideoRef) -> VideoEntry:
    if video.clip is None:
        return entry
    if entry.fps is None:
        raise RowError("bad clip", "`clip` is in seconds, and the frames have no rate. Give `fps`.")
    clipped = replace(entry, clip=video.clip)
    if not clipped.shown:
        seconds = entry.frames / entry.fps
        raise RowError("bad clip", f"`clip` starts at {video.clip[0]:g} s of a video of {seconds:g} s. Correct it.")
    return clipped
