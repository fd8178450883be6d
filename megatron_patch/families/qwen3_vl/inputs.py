"""Qwen3-VL takes Qwen2-VL's inputs, but a video's frames share one pixel budget, and each step follows its time."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from transformers import Qwen3VLVideoProcessor
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.visual import Visual
from megatron_patch.families.qwen2_vl.budgets import (
    FLOOR_MARGIN,
    FRAME_TOKENS,
    ROW_SHARE,
    Budgets,
    ProcessorFiles,
    Shrinking,
)
from megatron_patch.families.qwen2_vl.inputs import Qwen2VLInputs
from megatron_patch.models.grounding import BoxJson

_STEP_TEXT_TOKENS = 10  # a timestamp, and the two tokens around a step


@dataclass(frozen=True)
class Qwen3Budgets(Budgets):
    """`frame_min_pixels` counts a whole video. `frame_max_pixels` applies only if it is below `video_max_pixels`."""

    video_max_pixels: int

    @property
    def caps_frames(self) -> bool:
        return self.frame_max_pixels < self.video_max_pixels

    def _frame_size(self, source: tuple[int, int], frames: int) -> tuple[int, int]:
        frames, most = max(frames, self.temporal_patch_size), self.video_max_pixels
        if self.caps_frames:
            most = frames * max(min(self.frame_max_pixels, most // frames), int(self.frame_min_pixels * FLOOR_MARGIN))
        return smart_resize(frames, *source, self.temporal_patch_size, self.token_side, self.frame_min_pixels, most)

    def _spread(self, wanted: float, total: int) -> tuple[int, ...]:
        return tuple(np.linspace(0, total - 1, int(wanted)).round().astype(int).tolist())


class Qwen3ProcessorFiles(ProcessorFiles):
    video_class = Qwen3VLVideoProcessor

    def budgets(self, data: DataConfig) -> tuple[Budgets, Shrinking]:
        common, shrinking = super().budgets(data)
        video, group, token_pixels = self._video, common.temporal_patch_size, common.token_side**2
        row_tokens = max(1, int(data.seq_length * ROW_SHARE * FRAME_TOKENS / (FRAME_TOKENS + _STEP_TEXT_TOKENS)))
        total = video.size["longest_edge"]
        if data.video_max_pixels is None:
            total = min(total, row_tokens * token_pixels * group)
        own_cap = video.max_video_tokens * token_pixels if video.cap_pixels_per_frame else total
        cap = data.video_max_pixels or min(own_cap, data.max_pixels or total)
        cap = cap // token_pixels * token_pixels if cap < total else total  # the processor's cap counts whole tokens
        step_tokens = cap // token_pixels if data.video_max_pixels else min(cap // token_pixels, FRAME_TOKENS)
        steps_in_row = int(data.seq_length * ROW_SHARE) // (step_tokens + _STEP_TEXT_TOKENS)
        frames_in_row = max(video.min_frames, group, steps_in_row * group)
        own = {
            "frame_min_pixels": min(video.size["shortest_edge"], int(cap / FLOOR_MARGIN)),
            "frame_max_pixels": cap,
            "max_frames": common.num_frames or data.video_max_frames or min(video.max_frames, frames_in_row),
            "max_video_tokens": cap // token_pixels if cap < total else None,
        }
        return Qwen3Budgets(**asdict(common) | own, video_max_pixels=total), shrinking

    def _sampled(self, num_frames: int) -> int:
        return num_frames

    def _video_settings(self, budgets: Budgets) -> tuple[tuple[int, int], int | None]:
        assert isinstance(budgets, Qwen3Budgets)
        return (budgets.frame_min_pixels, budgets.video_max_pixels), budgets.max_video_tokens


_STEP = "<|vision_start|><|video_pad|><|vision_end|>"


class Qwen3VLInputs(Qwen2VLInputs):
    grounding = BoxJson(scale=1000)
    _files_class = Qwen3ProcessorFiles

    def __init__(self, folder: Path, data: DataConfig) -> None:
        super().__init__(folder, data)
        self.media_marks[_STEP] = "video"  # each step has these tokens around it, and the whole video does not

    def lay_out(self, visual: Visual, in_document: bool = False) -> str:
        if visual.modality == "image":
            return super().lay_out(visual, in_document)
        group = self.budgets.temporal_patch_size
        steps = (visual.timestamps[first : first + group] for first in range(0, len(visual.timestamps), group))
        return "".join(f"<{(times[0] + times[-1]) / 2:.1f} seconds>{_STEP}" for times in steps)

    def positions(self, ids: np.ndarray, spans: Sequence[tuple[int, Visual]]) -> np.ndarray:
        placeholders = np.isin(ids, list(self.placeholder_ids.values())).nonzero()[0]
        steps, done = [], 0
        for _, visual in spans:
            step = replace(visual, grid=(1, *visual.grid[1:]), tokens=visual.tokens // visual.grid[0])
            steps += [(start, step) for start in placeholders[done : done + visual.tokens : step.tokens].tolist()]
            done += visual.tokens
        return super().positions(ids, steps)
