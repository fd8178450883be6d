"""Chooses frames and sizes for a sample's media, from the sizes in its record."""

import math
from dataclasses import dataclass, replace

import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from megatron_patch.data.media.errors import check_size
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, VideoEntry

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
        source = (video.height, video.width)
        size = self._frame_size(source, len(indices))
        fps = video.fps or self.fps
        sampled_fps = len(indices) / len(shown) * fps
        return Visual(
            "video",
            video.members if video.container else tuple(video.members[index] for index in indices),
            indices if video.container else None,
            source,
            size,
            *self._grid_and_tokens(math.ceil(len(indices) / self.temporal_patch_size), size),
            seconds_per_grid=self.temporal_patch_size / sampled_fps,
            source_frames=video.frames if video.container else None,
            timestamps=tuple(index / fps for index in indices),
        )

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

    def smaller(self, budgets: Budgets, visuals: list[Visual]) -> Budgets | None:
        """One step down: the largest pictures first, and at the floor, the longest videos. None at the end."""
        image_pixels = max((math.prod(v.size) for v in visuals if v.modality == "image"), default=0)
        frame_pixels = max((math.prod(v.size) for v in visuals if v.modality == "video"), default=0)
        # The smaller of the budget and the size, because a side never goes below one token whatever the budget.
        image_pixels = min(image_pixels, budgets.image_max_pixels) if self.images else 0
        frame_pixels = min(frame_pixels, budgets.frame_max_pixels) if self.frame_size else 0
        if (largest := max(image_pixels, frame_pixels)) > self.floor_pixels:
            cap = max(int(largest * _SHRINK_STEP), self.floor_pixels)
            if image_pixels > cap:
                budgets = replace(budgets, image_max_pixels=cap, image_min_pixels=min(budgets.image_min_pixels, cap))
            if frame_pixels > cap:
                budgets = replace(budgets, frame_max_pixels=cap, frame_min_pixels=min(budgets.frame_min_pixels, cap))
            return budgets
        group = budgets.temporal_patch_size
        frames = max((v.grid[0] * group for v in visuals if v.modality == "video"), default=0)
        if self.frame_count and frames > max(budgets.min_frames, group):
            most = max(int(frames * _SHRINK_STEP) // group * group, group)
            return replace(budgets, max_frames=min(budgets.max_frames, most), max_listed_frames=most)
        return None
