"""The budgets for a sample's media: read from the processors' files, applied, and written back for the export."""

import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Resampling
from transformers import Qwen2VLImageProcessor, Qwen2VLVideoProcessor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.errors import check_size
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.models.common.processor import NO_ROW, pixel_statistics, place_patches, read_stored

ROW_SHARE = 0.9  #: of a row that one image or video may fill by default, as transformers' `max_video_tokens` has it
FLOOR_MARGIN = 1.05  #: the processor never caps a frame below this many times the least pixels
_SHRINK_STEP = 0.9


@dataclass(frozen=True)
class Budgets:
    """The settings of transformers' image and video processors, and what they make of a picture of a given size."""

    patch_size: int
    merge_size: int
    temporal_patch_size: int
    image_min_pixels: int
    image_max_pixels: int
    frame_min_pixels: int
    frame_max_pixels: int
    min_frames: int
    max_frames: int  #: sampled from a video file
    max_listed_frames: int  #: kept of a list of frames
    fps: float
    max_video_tokens: int | None  #: when set, a video's frames share ROW_SHARE of this many tokens
    num_frames: int | None  #: when set, this many are sampled from a video file, whatever its length

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    def plan(self, entry: ImageEntry | VideoEntry) -> Visual:
        check_size(entry.width, entry.height)
        return self._plan_image(entry) if isinstance(entry, ImageEntry) else self._plan_video(entry)

    def _plan_image(self, image: ImageEntry) -> Visual:
        source = (image.height, image.width)
        size = smart_resize(*source, self.token_side, self.image_min_pixels, self.image_max_pixels)
        return Visual("image", (image.member,), None, source, size, *self._grid_and_tokens(1, size))

    def _plan_video(self, video: VideoEntry) -> Visual:
        shown = video.shown
        indices = tuple(shown[index] for index in self._sample_frames(video))
        size = self._frame_size((video.height, video.width), len(indices))
        fps = video.fps or self.fps
        sampled_fps = len(indices) / len(shown) * fps
        grid, tokens = self._grid_and_tokens(math.ceil(len(indices) / self.temporal_patch_size), size)
        seconds = self.temporal_patch_size / sampled_fps
        return Visual.of_video(video, indices, fps, size, grid, tokens, seconds_per_grid=seconds)

    def _frame_size(self, source: tuple[int, int], frames: int) -> tuple[int, int]:
        max_pixels = self.frame_max_pixels
        if self.max_video_tokens is not None:
            total_pixels = int(self.max_video_tokens * self.token_side * self.token_side * ROW_SHARE)
            share = total_pixels * self.temporal_patch_size // frames
            max_pixels = max(min(max_pixels, share), int(self.frame_min_pixels * FLOOR_MARGIN))
        return smart_resize(*source, self.token_side, self.frame_min_pixels, max_pixels)

    def _sample_frames(self, video: VideoEntry) -> tuple[int, ...]:
        """Places among the frames that are shown."""
        total, group = len(video.shown), self.temporal_patch_size
        most = self.max_frames if video.container else self.max_listed_frames
        if self.num_frames and video.container and total >= group:
            return self._spread(min(self.num_frames, most), total)
        # Whoever made a list of frames has sampled them already.
        if total < group or (not video.container and total <= most):
            return tuple(range(total))
        wanted = max(total / (video.fps or self.fps) * self.fps, self.min_frames) if video.container else total
        return self._spread(min(wanted, most, total), total)

    def _spread(self, wanted: float, total: int) -> tuple[int, ...]:
        group = self.temporal_patch_size
        count = max(group, math.floor(wanted / group) * group)
        # In float32, as transformers rounds them. Its range sometimes holds one index too many.
        return tuple(torch.arange(0, total, total / count, dtype=torch.float32).int().tolist()[:count])

    def _grid_and_tokens(self, steps: int, size: tuple[int, int]) -> tuple[tuple[int, int, int], int]:
        grid = (steps, size[0] // self.patch_size, size[1] // self.patch_size)
        return grid, math.prod(grid) // self.merge_size**2


@dataclass(frozen=True)
class Shrinking:
    """Which budgets may give way when a sample does not fit: those that the user did not set."""

    images: bool
    frame_size: bool
    frame_count: bool
    floor_pixels: int  #: no picture is shrunk below this, since it would no longer show what the text is about
    min_pixels: int  #: nor an image below this, which the user set

    def smaller(self, budgets: Budgets, visuals: list[Visual]) -> Budgets | None:
        """One step down: the largest pictures first, and at the floor, the longest videos. None at the end."""
        image_pixels = max((math.prod(v.size) for v in visuals if v.modality == "image"), default=0)
        frame_pixels = max((math.prod(v.size) for v in visuals if v.modality == "video"), default=0)
        # The smaller of the budget and the size, because a side never goes below one token whatever the budget.
        image_pixels = min(image_pixels, budgets.image_max_pixels) if self.images else 0
        image_pixels = image_pixels if image_pixels > self.min_pixels else 0
        frame_pixels = min(frame_pixels, budgets.frame_max_pixels) if self.frame_size else 0
        if (largest := max(image_pixels, frame_pixels)) > self.floor_pixels:
            cap = max(int(largest * _SHRINK_STEP), self.floor_pixels)
            if image_pixels > cap:
                most = max(cap, self.min_pixels)
                budgets = replace(budgets, image_max_pixels=most, image_min_pixels=min(budgets.image_min_pixels, most))
            if frame_pixels > cap:
                budgets = replace(budgets, frame_max_pixels=cap, frame_min_pixels=min(budgets.frame_min_pixels, cap))
            return budgets
        group = budgets.temporal_patch_size
        frames = max((v.grid[0] * group for v in visuals if v.modality == "video"), default=0)
        if self.frame_count and frames > max(budgets.min_frames, group):
            most = max(int(frames * _SHRINK_STEP) // group * group, group)
            return replace(budgets, max_frames=min(budgets.max_frames, most), max_listed_frames=most)
        return None


_DEFAULT_FPS = 2.0
FRAME_TOKENS = 128  # by default, a long video loses frames rather than go below this many tokens per time step
_FLOOR_TOKENS = 64


class ProcessorFiles:
    video_class: Any = Qwen2VLVideoProcessor

    def __init__(self, folder: Path, vision_config: Any) -> None:
        self._image = Qwen2VLImageProcessor.from_pretrained(folder)
        self._video = self.video_class.from_pretrained(folder)
        self._stored = read_stored(folder)
        # With both keys transformers samples nothing. A class's own default rate gives way to a stored number.
        has_rate = self.video_class.get_video_processor_dict(folder)[0].get("fps")
        self._num_frames = None if has_rate else self._video.num_frames
        self.mean, self.std = pixel_statistics(self._image)
        if pixel_statistics(self._video) != (self.mean, self.std):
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
        self._check_min_pixels(data, image_max)
        frame_max = data.video_max_pixels or min(
            video.size["longest_edge"], row_tokens * token_pixels, data.max_pixels or sys.maxsize
        )
        frame_tokens = frame_max // token_pixels
        if data.video_max_pixels is None:
            frame_tokens = min(frame_tokens, max(FRAME_TOKENS, video.size["shortest_edge"] // token_pixels))
        frames_in_row = max(video.min_frames, group, row_tokens // max(frame_tokens, 1) * group)
        num_frames = self._fixed_frames(data)
        budgets = Budgets(
            patch_size=image.patch_size,
            merge_size=image.merge_size,
            temporal_patch_size=group,
            image_min_pixels=data.min_pixels or min(image.size["shortest_edge"], image_max),
            image_max_pixels=image_max,
            frame_min_pixels=min(video.size["shortest_edge"], frame_max),
            frame_max_pixels=frame_max,
            min_frames=video.min_frames,
            max_frames=num_frames or data.video_max_frames or min(video.max_frames, frames_in_row),
            max_listed_frames=data.video_max_frames or video.max_frames,
            fps=data.video_fps or video.fps or _DEFAULT_FPS,
            max_video_tokens=self._video_tokens(data),
            num_frames=num_frames,
        )
        shrinking = Shrinking(
            images=data.max_pixels is None,
            frame_size=data.video_max_pixels is None,
            frame_count=data.video_max_frames is None,
            floor_pixels=max(1, min(_FLOOR_TOKENS, data.seq_length // 8)) * token_pixels,
            min_pixels=data.min_pixels or 0,
        )
        return budgets, shrinking

    def _check_min_pixels(self, data: DataConfig, most: int) -> None:
        if data.min_pixels is None or data.min_pixels <= most:
            return
        if data.max_pixels:
            limit, key = f"data.max_pixels={most}", "data.max_pixels"
        elif most == self._image.size["longest_edge"]:
            limit, key = f"the checkpoint's max_pixels of {most}", "data.max_pixels"
        else:
            limit, key = f"the {most} pixels that fit a row", "data.seq_length"
        raise UserError(f"data.min_pixels={data.min_pixels} is above {limit}. Lower it, or raise {key}.")

    def _video_tokens(self, data: DataConfig) -> int | None:
        video = self._video
        if data.video_max_pixels:
            return None
        if getattr(video, "cap_pixels_per_frame", None):
            return min(video.max_video_tokens, data.seq_length)
        # Under a cap, a frame gets FLOOR_MARGIN times its least pixels, even if that is more than its most.
        most = min(video.size["longest_edge"], data.max_pixels or sys.maxsize)
        has_room = most >= int(video.size["shortest_edge"] * FLOOR_MARGIN)
        return data.seq_length if has_room and data.seq_length < NO_ROW else None

    def _fixed_frames(self, data: DataConfig) -> int | None:
        if data.video_fps or not self._num_frames:
            return None
        group, own = self._video.temporal_patch_size, self._sampled(self._num_frames)
        most = data.video_max_frames or own
        return own if own <= most else most // group * group

    def _sampled(self, num_frames: int) -> int:
        """How many frames the processor takes when it is asked for this many."""
        group = self._video.temporal_patch_size
        return max(1, round(num_frames / group)) * group

    def patches(self, budgets: Budgets) -> dict[str, dict[str, Any]]:
        """File name -> top-level keys to set, so that the files' processors have these budgets."""
        image = _pixel_keys(self._image, budgets.image_min_pixels, budgets.image_max_pixels)
        pixels, max_video_tokens = self._video_settings(budgets)
        video = _pixel_keys(self._video, *pixels)
        # `do_sample_frames` stays as it is: turned on, the processor refuses frames that come without metadata.
        wanted = self._sampling(budgets)
        if max_video_tokens is not None:
            wanted |= {"cap_pixels_per_frame": True, "max_video_tokens": max_video_tokens}
        elif getattr(self._video, "cap_pixels_per_frame", None):
            wanted["cap_pixels_per_frame"] = False
        video |= {key: value for key, value in wanted.items() if getattr(self._video, key, None) != value}

        whole = {"video_processor_type": self.video_class.__name__} | _pixel_range(*pixels)
        return place_patches(self._stored, image, video, whole)

    def _sampling(self, budgets: Budgets) -> dict[str, Any]:
        if budgets.num_frames is None:
            return {"fps": budgets.fps, "max_frames": budgets.max_frames, "num_frames": None}
        is_own = budgets.num_frames == self._sampled(self._video.num_frames)
        return {"fps": None} if is_own else {"fps": None, "num_frames": budgets.num_frames}

    def _video_settings(self, budgets: Budgets) -> tuple[tuple[int, int], int | None]:
        """The video processor's pixel range, and its `max_video_tokens` if that is to apply."""
        return (budgets.frame_min_pixels, budgets.frame_max_pixels), budgets.max_video_tokens


def _pixel_keys(processor: Any, least: int, most: int) -> dict[str, Any]:
    unchanged = (processor.size["shortest_edge"], processor.size["longest_edge"]) == (least, most)
    return {} if unchanged else _pixel_range(least, most)


def _pixel_range(least: int, most: int) -> dict[str, Any]:
    # Both spellings, since releases and servers differ in which one they read.
    return {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}
