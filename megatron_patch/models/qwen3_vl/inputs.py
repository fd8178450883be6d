"""Qwen3-VL takes Qwen2-VL's inputs, but each step of a video is a picture of its own, after its time as text."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.visual import Visual
from megatron_patch.models.grounding.forms import BoxJson
from megatron_patch.models.qwen2_vl.inputs import Qwen2VLInputs
from megatron_patch.models.qwen3_vl.budgets import Qwen3ProcessorFiles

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
