"""A foreign sample's files as a row of a known dialect.

Energon's sample types and Pai-Megatron-Patch's are read through a `field_map`, and raw samples by their suffixes.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from megatron_patch.data.datasets.foreign import JSON_SUFFIXES, TEXT_SUFFIXES, Files, decode_file, suffix_of
from megatron_patch.data.datasets.tar_files import Stored
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.dialects import read_row
from megatron_patch.data.sources.dialects.content import literal_part
from megatron_patch.data.sources.dialects.conversation import TURN_LISTS
from megatron_patch.data.sources.draft import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Draft, Location, take_media
from megatron_patch.data.sources.fields import RESPONSES, Fields, as_list, as_number, is_empty, show
from megatron_patch.data.sources.row import RowError

type Values = dict[str, Any]

_ACCESS = re.compile(r"[^\[\],]+(\[[^\[\],]+\])*")
_AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus")
_PAI_FIELDS = {"jpgs": "imgs", "videos": "videos", "mp4s": "videos", "mp3s": "audios", "json": "conversation"}
_CHAT_FIELDS = (*TURN_LISTS, *RESPONSES, "question", "query", "instruction", "answers", "chosen")


@dataclass(frozen=True)
class SampleType:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    to_row: Callable[[Values, str, Files], Values]  #: from the mapped values, the sample's key and its files

    def read(self, field_map: Mapping[str, str], key: str, files: Files) -> list[Draft]:
        decoded: Values = {}
        values = {field: _look_up(access, files, decoded) for field, access in field_map.items()}
        return read_row(Fields(self.to_row(values, key, files), "the sample"))


def is_field_access(text: Any) -> bool:
    """Such as `jpg`, `json[turns][0]`, or alternatives: `jpg,png`."""
    return isinstance(text, str) and all(_ACCESS.fullmatch(option.strip()) for option in text.split(","))


def file_named(name: str, key: str, files: Files) -> str | None:
    """Which of a sample's files `name` means, written with or without the key."""
    short = name.rpartition("/")[2].removeprefix(key.rpartition("/")[2] + ".")
    return next((each for each in (name, short) if each in files), None)


def _look_up(access: str, files: Files, decoded: Values) -> Any:
    for option in access.split(","):
        name, *steps = re.findall(r"[^\[\]]+", option.strip())
        if name not in files:
            continue
        if name not in decoded:
            decoded[name] = decode_file(name, files[name])
        value = decoded[name]
        try:
            for step in steps:
                value = value[int(step) if isinstance(value, list) else step]
        except (LookupError, TypeError, ValueError):
            continue
        return value
    raise RowError("missing field", f"field_map asks for {access}, which is not in its files {show(sorted(files))}")


def _image(value: Any) -> bytes:
    if not isinstance(value, bytes) or not value:
        raise RowError("bad media", f"its image is {show(value)}, not the content of an image file")
    return value


def _vqa_row(values: Values, key: str, files: Files) -> Values:
    if (marked := str(values["context"]).count("<image>")) > 1:
        raise Skip("media_mismatch", f"{key}: its question marks {marked} places for one image", "image")
    return {**values, "image": _image(values["image"])}


def _caption_row(values: Values, key: str, files: Files) -> Values:
    return {"image": _image(values["image"]), "caption": values["caption"]}


def _text_row(values: Values, key: str, files: Files) -> Values:
    return {"text": [literal_part(values["text"])]}


def _interleaved_row(values: Values, key: str, files: Files) -> Values:
    parts = []
    for item in as_list(values["sequence"]):
        if isinstance(item, str) and suffix_of(item) in IMAGE_SUFFIXES and "." in item and len(item.split()) == 1:
            name = file_named(item, key, files)
            if name is None:
                raise RowError("missing media", f"its sequence names {show(item)}, which is not among its files")
            item = files[name]
        is_image = isinstance(item, bytes)
        parts.append({"image": item} if is_image else literal_part(item))
    media = [name for name in files if suffix_of(name) in IMAGE_SUFFIXES + VIDEO_SUFFIXES]
    if lost := [name for name in media if {"image": files[name]} not in parts]:
        raise RowError("markers and media differ", f"its sequence has no place for {show(lost)}")
    return {"text": parts}


def _pai_row(values: Values, key: str, files: Files) -> Values:
    talk = values["conversation"]
    row = dict(talk) if isinstance(talk, dict) else {"conversations": talk}
    videos = as_list(values.get("videos"))
    if not all(isinstance(frames, list) and frames for frames in videos):
        raise RowError("bad media", "a video is not a list of frames")
    # Pai stores the time between two frames under the name of the time between two temporal patches.
    intervals = [as_number(each, "second_per_grid_ts") for each in as_list(row.pop("second_per_grid_ts", None))]
    if videos and intervals:
        if len(intervals) != len(videos) or 0 in intervals:
            raise RowError("bad number", f"second_per_grid_ts is {show(intervals)} for {len(videos)} video(s)")
        row["sample_fps"] = [1 / interval for interval in intervals]
    row["images"] = [_image(image) for image in as_list(values.get("imgs"))]
    row["videos"] = [[_image(frame) for frame in frames] for frames in videos]
    if not is_empty(values.get("audios")):
        raise RowError("audio", "it has sound, which cannot be trained on")
    return row


PAI = SampleType(("conversation",), ("imgs", "videos", "audios"), _pai_row)

#: By class name, less its ending: VQASample and the older VQAWebdataset are both "VQA".
SAMPLE_TYPES = {
    "VQA": SampleType(("image", "context", "answers"), ("answer_weights",), _vqa_row),
    "Captioning": SampleType(("image", "caption"), (), _caption_row),
    "Interleaved": SampleType(("sequence",), (), _interleaved_row),
    "Text": SampleType(("text",), (), _text_row),
    "ChatML": PAI,
}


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
