"""How a checkpoint prepares its inputs, and what the run's `data.*` keys make of that."""

from dataclasses import dataclass, replace
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.errors import UserError
from megatron_patch.models.common.processor import Triple
from megatron_patch.models.internvl.styles import STYLES
from megatron_patch.models.internvl.tiling import Tiling
from megatron_patch.models.qwen2_vl.budgets import ROW_SHARE

#: Mean and deviation, for levels from 0 to 1.
NORMALISATIONS: dict[str, tuple[Triple, Triple]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "clip": ((0.4814546, 0.4578275, 0.40821073), (0.2686295, 0.2613025, 0.2757711)),
    "siglip": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
}


@dataclass(frozen=True)
class InputSettings:
    tiling: Tiling
    mean: Triple  #: for levels from 0 to 1
    std: Triple
    style: str | None  #: None for a template of the checkpoint's own


def for_run(stored: InputSettings, data: DataConfig) -> InputSettings:
    """What the user set, and otherwise the checkpoint's settings cut down to one row."""
    data.refuse(("max_pixels", "video_max_pixels"), "InternVL's tiles have one size. Use data.max_tiles instead")
    if data.decode != "exact":
        raise UserError(f"data.decode={data.decode} is not available for InternVL. Use exact.")
    if data.pad_to_square and data.augment:
        raise UserError("data.pad_to_square has no effect with data.augment, as in InternVL's trainer. Remove one.")
    if not stored.tiling.original:
        _check_processor_can_follow(stored, data)
    mean, std = stored.mean, stored.std
    if data.normalize is not None:
        mean, std = NORMALISATIONS[choice("data.normalize", data.normalize, NORMALISATIONS)]
    style = stored.style
    if data.conversation_style is not None or stored.tiling.original:
        style = choice("data.conversation_style", data.conversation_style or style, STYLES)
    return InputSettings(_tiling(stored.tiling, data), mean, std, style)


def choice(key: str, name: str | None, known: dict[str, Any]) -> str:
    spellings = {each.lower(): each for each in known}
    if str(name).lower() not in spellings:
        raise UserError(f"{key} must be one of {', '.join(known)}, and would be {name}. Set it to one of them.")
    return spellings[str(name).lower()]


def _check_processor_can_follow(stored: InputSettings, data: DataConfig) -> None:
    wanted = (data.conversation_style or "").lower()
    beyond = {
        "thumbnail": data.thumbnail is False,
        "pad_to_square": data.pad_to_square,
        "conversation_style": wanted and wanted != (stored.style or "").lower(),
    }
    data.refuse(
        (key for key, is_beyond in beyond.items() if is_beyond),
        "a checkpoint in transformers' format follows its own processor and template. Remove the key, or train the "
        "model in OpenGVLab's format",
    )


def _tiling(stored: Tiling, data: DataConfig) -> Tiling:
    thumbnail = stored.thumbnail if data.thumbnail is None else data.thumbnail
    in_row = int(data.seq_length * ROW_SHARE) // stored.tile_tokens
    min_tiles = data.min_tiles or min(stored.min_tiles, data.max_tiles or stored.min_tiles)
    min_frames = data.video_min_frames or min(stored.min_frames, data.video_max_frames or stored.max_frames)
    tiled = stored.tiled or max(data.max_tiles or 1, data.min_tiles or 1) > 1
    if stored.original and data.max_tiles == 1 and data.pad_to_square:  # only an untiled image is padded
        tiled = False
    tiling = replace(
        stored,
        tiled=tiled,
        min_tiles=min_tiles,
        max_tiles=data.max_tiles or max(min(stored.max_tiles, in_row - thumbnail), min_tiles),
        thumbnail=thumbnail,
        pad_to_square=stored.pad_to_square if data.pad_to_square is None else data.pad_to_square,
        augment=bool(data.augment),
        min_frames=min_frames,
        max_frames=data.video_max_frames or max(min(stored.max_frames, in_row), min_frames),
        max_listed_frames=data.video_max_frames,
        fps=data.video_fps or stored.fps,
        fixed_tiles=data.max_tiles is not None,
        fixed_frames=data.video_max_frames is not None,
    )
    if tiling.min_tiles > tiling.max_tiles:
        raise UserError(f"data.min_tiles={data.min_tiles} is above data.max_tiles={data.max_tiles}.")
    if tiling.min_frames > tiling.max_frames:
        raise UserError(f"data.video_min_frames={min_frames} is above data.video_max_frames={data.video_max_frames}.")
    return tiling
