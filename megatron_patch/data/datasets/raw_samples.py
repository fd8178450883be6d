"""WebDataset samples that nothing describes, read by the suffixes of their files."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from megatron_patch.data.datasets.decoding import JSON_SUFFIXES, TEXT_SUFFIXES, Files, decode_file, suffix_of
from megatron_patch.data.datasets.sample_types import PAI, file_named
from megatron_patch.data.datasets.stored import Stored
from megatron_patch.data.sources.dialects import read_row
from megatron_patch.data.sources.dialects.content import literal_part
from megatron_patch.data.sources.dialects.conversation import TURN_LISTS
from megatron_patch.data.sources.draft import Draft, Location
from megatron_patch.data.sources.fields import RESPONSES, Fields, show
from megatron_patch.data.sources.media_fields import IMAGE_SUFFIXES, VIDEO_SUFFIXES, take_media
from megatron_patch.data.sources.row import RowError

_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus")
_PAI_FIELDS = {"jpgs": "imgs", "videos": "videos", "mp4s": "videos", "mp3s": "audios", "json": "conversation"}
_CHAT_FIELDS = (*TURN_LISTS, *RESPONSES, "question", "query", "instruction", "answers")


def read_by_suffix(stored: Stored, names: Collection[str]) -> Stored:
    """`names` are those of the files that the dataset has, or their suffixes."""
    read = partial(_read_sample, text_only=_is_text_only(names))
    return replace(stored, read=read, settings="raw", is_pai=_is_pai(names))


def _is_pai(names: Iterable[str]) -> bool:
    return "jpgs" in names


def _is_text_only(names: Iterable[str]) -> bool:
    return all(suffix_of(name) in TEXT_SUFFIXES + JSON_SUFFIXES for name in names)


def _read_sample(key: str, files: Files, *, text_only: bool) -> list[Draft]:
    """`text_only` is false in a dataset that has media, where a lone caption has lost its image."""
    if _is_pai(files):
        return PAI.read({field: name for name, field in _PAI_FIELDS.items() if name in files}, key, files)
    if _with_suffix(files, _AUDIO_SUFFIXES):
        raise RowError("audio", "it has sound, which cannot be trained on")
    images, videos = _with_suffix(files, IMAGE_SUFFIXES), _with_suffix(files, VIDEO_SUFFIXES)
    text, row = _decode_only(files, TEXT_SUFFIXES), _decode_only(files, JSON_SUFFIXES)
    if text is None and row is None:
        raise RowError("missing text", f"it has neither a .txt nor a .json file, only {show(sorted(files))}")
    if not (images or videos) and not (_is_text_only(files) and (text_only or text is None)):
        raise RowError("missing media", f"it has no image or video, only {show(sorted(files))}")
    row = {"conversations": row} if isinstance(row, list) else row
    if text is not None:
        if isinstance(row, dict) and Fields(row, "its JSON").has(*_CHAT_FIELDS):
            raise RowError("ambiguous row", "it has both a .txt file and a conversation in its JSON. Keep one.")
        if any(name.partition(".")[0] in _CHAT_FIELDS for name in files):
            raise RowError("ambiguous row", f"its files {show(sorted(files))} are not a caption. Give a field_map.")
        if len(images) + len(videos) > 1 and "<image>" not in text and "<video>" not in text:
            raise RowError("ambiguous row", f"its text does not say where {show(images + videos)} go. Add markers.")
        row = {"text": text if images or videos else [literal_part(text)]}
    return [_embed(draft, key, files, images, videos) for draft in _read_with_media(row, images, videos)]


def _with_suffix(files: Files, suffixes: tuple[str, ...]) -> list[str]:
    """In the order of their numbers, so that 2.jpg comes before 10.jpg."""
    names = [name for name in files if suffix_of(name) in suffixes]
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(20), name))


def _decode_only(files: Files, suffixes: tuple[str, ...]) -> Any:
    names = _with_suffix(files, suffixes)
    if len(names) > 1:
        raise RowError("ambiguous row", f"it has {show(names)}. A key ends at its first dot, so rename dotted files.")
    return decode_file(names[0], files[names[0]]) if names else None


def _read_with_media(row: Any, images: list[str], videos: list[str]) -> list[Draft]:
    """A row that names no media is about those beside it."""
    named = take_media(Fields(row, "its JSON"))
    if named.images or named.videos or not (images or videos):
        return read_row(Fields(row, "its JSON"))
    try:
        return read_row(Fields({**row, "images": images, "videos": videos}, "its JSON"))
    except RowError as error:
        try:
            drafts = read_row(Fields(row, "its JSON"))  # its content parts may name them
        except RowError:
            raise error from None
        if not (drafts[0].images or drafts[0].videos):
            raise
        return drafts


def _embed(draft: Draft, key: str, files: Files, images: list[str], videos: list[str]) -> Draft:
    used = set()

    def content(location: Location, candidates: list[str]) -> bytes:
        name = file_named(location, key, files) if isinstance(location, str) else None
        if name is None and len(candidates) == len(draft.images) + len(draft.videos) == 1:
            name = candidates[0]  # the row still has the path from before it was packed
        if name is None:
            raise RowError("missing media", f"it names {show(location)}, which is not among {show(sorted(files))}")
        used.add(name)
        return files[name]

    def video_content(location: Location | tuple[Location, ...]) -> Location | tuple[Location, ...]:
        if isinstance(location, tuple):
            return tuple(content(frame, []) for frame in location)
        return content(location, videos)

    embedded = replace(
        draft,
        images=tuple(replace(image, location=content(image.location, images)) for image in draft.images),
        videos=tuple(replace(video, location=video_content(video.location)) for video in draft.videos),
    )
    if unused := [name for name in images + videos if name not in used]:
        raise RowError("markers and media differ", f"its JSON has no place for {show(unused)}")
    return embedded
