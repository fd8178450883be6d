"""A checkpoint's image and video processor settings: read for training, and patched for the export."""

import json
import sys
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from transformers import Qwen2VLImageProcessor, Qwen2VLVideoProcessor

from megatron_patch.config.data import DataConfig
from megatron_patch.errors import UserError
from megatron_patch.models.qwen2_vl.budgets import ROW_SHARE, Budgets, Shrinking

IMAGE_FILE = "preprocessor_config.json"
VIDEO_FILE = "video_preprocessor_config.json"
NESTED_FILE = "processor_config.json"

_DEFAULT_FPS = 2.0
_FRAME_TOKENS = 128  # by default, a long video loses frames rather than go below this many tokens per time step
_FLOOR_TOKENS = 64

type Triple = tuple[float, float, float]


class ProcessorFiles:
    def __init__(self, folder: Path, vision_config: Any) -> None:
        self._image = Qwen2VLImageProcessor.from_pretrained(folder)
        self._video = Qwen2VLVideoProcessor.from_pretrained(folder)
        # Kept now, because the folder may be gone by the time of the export.
        files = (folder / name for name in (IMAGE_FILE, VIDEO_FILE, NESTED_FILE))
        self._stored = {file.name: json.loads(file.read_bytes()) for file in files if file.is_file()}
        self.mean, self.std = _statistics(self._image)
        if _statistics(self._video) != (self.mean, self.std):
            raise UserError(
                f"{folder} normalises videos and images differently, which is not supported. "
                "Give both processors the same image_mean and image_std."
            )
        tower = (vision_config.patch_size, vision_config.spatial_merge_size, vision_config.temporal_patch_size)
        for processor in (self._image, self._video):
            found = (processor.patch_size, processor.merge_size, processor.temporal_patch_size)
            if found != tower:
                raise UserError(
                    f"In {folder}, the processor's patch, merge and temporal patch sizes are {found}, "
                    f"but those of config.json are {tower}. Correct the file that is wrong."
                )
            if not processor.do_resize or processor.resample != Resampling.BICUBIC:
                raise UserError(
                    f"Only bicubic resizing is supported. Set do_resize to true and resample to 3 in {folder}."
                )
            if not processor.size["shortest_edge"] or not processor.size["longest_edge"]:
                raise UserError(f"The processor of {folder} gives no pixel range. Set its min_pixels and max_pixels.")

    def budgets(self, data: DataConfig) -> tuple[Budgets, Shrinking]:
        """What the user set, and otherwise the checkpoint's settings cut down to one row."""
        image, video = self._image, self._video
        group = video.temporal_patch_size
        token_pixels = (image.patch_size * image.merge_size) ** 2
        for key in ("max_pixels", "video_max_pixels"):
            if (getattr(data, key) or token_pixels) < token_pixels:
                raise UserError(f"data.{key} counts pixels, and must be at least one token's {token_pixels}.")
        if (data.video_max_frames or group) < group:
            raise UserError(f"data.video_max_frames must be at least {group}, the frames in one patch.")

        row_tokens = max(1, int(data.seq_length * ROW_SHARE))
        image_max = data.max_pixels or min(image.size["longest_edge"], row_tokens * token_pixels)
        frame_max = data.video_max_pixels or min(
            video.size["longest_edge"], row_tokens * token_pixels, data.max_pixels or sys.maxsize
        )
        frame_tokens = frame_max // token_pixels
        if data.video_max_pixels is None:
            frame_tokens = min(frame_tokens, max(_FRAME_TOKENS, video.size["shortest_edge"] // token_pixels))
        frames_in_row = max(video.min_frames, group, row_tokens // max(frame_tokens, 1) * group)
        own_cap = video.max_video_tokens if getattr(video, "cap_pixels_per_frame", None) else data.seq_length
        budgets = Budgets(
            patch_size=image.patch_size,
            merge_size=image.merge_size,
            temporal_patch_size=group,
            image_min_pixels=min(image.size["shortest_edge"], image_max),
            image_max_pixels=image_max,
            frame_min_pixels=min(video.size["shortest_edge"], frame_max),
            frame_max_pixels=frame_max,
            min_frames=video.min_frames,
            max_frames=data.video_max_frames or min(video.max_frames, frames_in_row),
            max_listed_frames=data.video_max_frames or video.max_frames,
            fps=data.video_fps or video.fps or _DEFAULT_FPS,
            max_video_tokens=None if data.video_max_pixels else min(own_cap, data.seq_length),
        )
        shrinking = Shrinking(
            images=data.max_pixels is None,
            frame_size=data.video_max_pixels is None,
            frame_count=data.video_max_frames is None,
            floor_pixels=max(1, min(_FLOOR_TOKENS, data.seq_length // 8)) * token_pixels,
        )
        return budgets, shrinking

    def patches(self, budgets: Budgets) -> dict[str, dict[str, Any]]:
        """File name -> top-level keys to set, so that the files' processors have these budgets."""
        image = _pixel_keys(self._image, budgets.image_min_pixels, budgets.image_max_pixels)
        video = _pixel_keys(self._video, budgets.frame_min_pixels, budgets.frame_max_pixels)
        # `do_sample_frames` stays as it is: turned on, the processor refuses frames that come without metadata.
        wanted: dict[str, Any] = {"fps": budgets.fps, "max_frames": budgets.max_frames}
        if budgets.max_video_tokens is not None:
            wanted |= {"cap_pixels_per_frame": True, "max_video_tokens": budgets.max_video_tokens}
        elif getattr(self._video, "cap_pixels_per_frame", None):
            wanted["cap_pixels_per_frame"] = False
        video |= {key: value for key, value in wanted.items() if getattr(self._video, key, None) != value}

        nested = self._stored.get(NESTED_FILE, {})
        changes = {"image_processor": image, "video_processor": video}
        patches = {NESTED_FILE: {key: nested[key] | keys for key, keys in changes.items() if keys and key in nested}}
        if IMAGE_FILE in self._stored:
            patches[IMAGE_FILE] = image
        if VIDEO_FILE in self._stored:
            patches[VIDEO_FILE] = video
        elif "video_processor" not in nested and (image or video):
            # Videos took their settings from the image file, and now need a whole file of their own.
            inherited = {k: v for k, v in self._stored[IMAGE_FILE].items() if k not in ("image_processor_type", "size")}
            pixels = _pixel_range(budgets.frame_min_pixels, budgets.frame_max_pixels)
            patches[VIDEO_FILE] = inherited | {"video_processor_type": "Qwen2VLVideoProcessor"} | pixels | video
        return {name: keys for name, keys in patches.items() if keys}


def _pixel_keys(processor: Any, least: int, most: int) -> dict[str, Any]:
    unchanged = (processor.size["shortest_edge"], processor.size["longest_edge"]) == (least, most)
    return {} if unchanged else _pixel_range(least, most)


def _pixel_range(least: int, most: int) -> dict[str, Any]:
    # Both spellings, since releases and servers differ in which one they read.
    return {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}


def _statistics(processor: Any) -> tuple[Triple, Triple]:
    """Mean and deviation in 0-255 units, with the processor's rescaling folded in."""
    scale = 1 / processor.rescale_factor if processor.do_rescale else 1.0

    def per_channel(value: Any) -> Triple:
        red, green, blue = [value] * 3 if isinstance(value, int | float) else value
        return red * scale, green * scale, blue * scale

    if not processor.do_normalize:
        return per_channel(0.0), per_channel(1.0)
    return per_channel(processor.image_mean), per_channel(processor.image_std)
