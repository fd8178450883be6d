"""Energon's sample types and Pai-Megatron-Patch's, read through a `field_map` into the rows of known dialects."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_patch.data.datasets.decoding import Files, decode_file, suffix_of
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.dialects import read_row
from megatron_patch.data.sources.dialects.content import literal_part
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.fields import Fields, as_list, as_number, is_empty, show
from megatron_patch.data.sources.media_fields import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from megatron_patch.data.sources.row import RowError

type Values = dict[str, Any]

_ACCESS = re.compile(r"[^\[\],]+(\[[^\[\],]+\])*")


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
