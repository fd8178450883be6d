"""The inputs of Qwen2-VL and Qwen2.5-VL: tokenizer and template, media to patches, and positions."""

import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.patch_format import PatchFormat
from megatron_patch.data.media.pixels import Member, load_frames, patchify
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, Settings, VideoEntry
from megatron_patch.families.qwen2_vl.budgets import Budgets, ProcessorFiles
from megatron_patch.models.common.processor import reading_files, warn_of_unused, without_row
from megatron_patch.models.grounding import BoxJson, BoxTokens, Grounding
from megatron_patch.models.inputs import ChatInputs, SizeLimit


class Qwen2VLInputs(ChatInputs):
    grounding: Grounding = BoxTokens(scale=1000)
    _files_class = ProcessorFiles

    def __init__(self, folder: Path, data: DataConfig) -> None:
        data.refuse(
            ["max_tiles"], "it is for models that cut tiles. Remove it; data.max_pixels sizes this model's images"
        )
        super().__init__(folder)
        with reading_files(folder):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._files = self._files_class(folder, config.vision_config)
        for token, key in _CONFIG_KEYS.items():
            self.check_token(token, key, getattr(config, key))

        added = self.tokenizer.get_added_vocab()
        self.placeholder_ids = {"image": config.image_token_id, "video": config.video_token_id}
        self.media_marks = {"<|image_pad|>": "image", "<|video_pad|>": "video"}
        self.control_ids = frozenset(added[name] for name in _CONTROL_TOKENS if name in added)

        self.budgets, self._shrinking = self._files.budgets(data)
        self._exported_budgets, _ = self._files.budgets(without_row(data))
        self._fast = data.decode == "fast"
        self.pixel_mean, self.pixel_std = self._files.mean, self._files.std
        self._tokens_per_second = self._time_scale(config.vision_config)
        self.patch_format = PatchFormat(
            self.budgets.patch_size,
            self.budgets.temporal_patch_size,
            self.pixel_mean,
            self.pixel_std,
            timed=self._tokens_per_second is not None,
        )

    def media_plans(
        self,
        entries: Sequence[ImageEntry | VideoEntry],
        settings: Settings | None = None,
        rng: random.Random | None = None,
    ) -> Iterator[list[Visual]]:
        if entries:
            warn_of_unused(settings)
        budgets: Budgets | None = self.budgets
        while budgets is not None:
            visuals = [budgets.plan(entry) for entry in entries]
            yield visuals
            budgets = self._shrinking.smaller(budgets, visuals)

    def size_limits(self, images: Sequence[ImageEntry], settings: Settings) -> list[SizeLimit]:
        return [SizeLimit(self._exported_budgets.plan(image), "data.max_pixels") for image in images]

    def most_frame_tokens(self) -> int:
        budgets = self.budgets
        return max(1, max(budgets.image_max_pixels, budgets.frame_max_pixels) // budgets.token_side**2)

    def lay_out(self, visual: Visual, in_document: bool = False) -> str:
        placeholder = f"<|{visual.modality}_pad|>"
        return f"<|vision_start|>{placeholder}<|vision_end|>" if in_document else placeholder

    def frames(self, visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
        return load_frames(visual, members, self._fast)

    def write_patches(self, visual: Visual, frames: list[torch.Tensor], out: torch.Tensor) -> None:
        frames_per_patch = self.budgets.temporal_patch_size if visual.modality == "video" else 1
        patchify(frames, self.budgets.patch_size, self.budgets.merge_size, frames_per_patch, out)

    def positions(self, ids: np.ndarray, spans: Sequence[tuple[int, Visual]]) -> np.ndarray:
        return mrope_positions(len(ids), spans, self.budgets.merge_size, self._tokens_per_second)

    def training_patches(self) -> Patches:
        return self._files.patches(self.budgets)

    def served_patches(self) -> Patches:
        return self._files.patches(self._exported_budgets)

    def _time_scale(self, vision_config: Any) -> float | None:
        """Positions per second of video. Qwen2-VL counts frames instead."""
        return None


_CONFIG_KEYS = {
    "<|image_pad|>": "image_token_id",
    "<|video_pad|>": "video_token_id",
    "<|vision_start|>": "vision_start_token_id",
    "<|vision_end|>": "vision_end_token_id",
}
_CONTROL_TOKENS = (*_CONFIG_KEYS, "<|vision_pad|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>")


def mrope_positions(
    length: int, spans: Sequence[tuple[int, Visual]], merge_size: int, tokens_per_second: float | None
) -> np.ndarray:
    """int64 [3, length] for time, height and width. A span is the index of a visual's first token, and the visual.

    Without `tokens_per_second`, each step of a video's time axis counts as one.
    """
    positions = np.empty((3, length), dtype=np.int64)
    done = next_position = 0
    for start, visual in spans:
        positions[:, done:start] = np.arange(start - done) + next_position
        next_position += start - done
        steps, height, width = visual.grid
        block = np.indices((steps, height // merge_size, width // merge_size)).reshape(3, -1)
        if tokens_per_second is not None:
            # In float32, since a product just below a whole number must round as it does in transformers.
            interval = np.float32(tokens_per_second) * np.float32(visual.seconds_per_grid)
            block[0] = block[0].astype(np.float32) * interval
        done = start + visual.tokens
        positions[:, start:done] = block + next_position
        next_position += int(block.max()) + 1
    positions[:, done:] = np.arange(length - done) + next_position
    return positions


class Qwen25VLInputs(Qwen2VLInputs):
    """A video's positions follow its time in seconds, and boxes are JSON."""

    grounding = BoxJson(scale=None)

    def _time_scale(self, vision_config: Any) -> float | None:
        return vision_config.tokens_per_second
