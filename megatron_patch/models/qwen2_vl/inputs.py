"""What the chat task needs from Qwen2-VL: tokenizer and template, media to patches, and positions."""

import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer

from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.config.data import TILE_KEYS, DataConfig
from megatron_patch.data.media.patch_format import PatchFormat
from megatron_patch.data.media.pixels import Member, load_frames, patchify
from megatron_patch.data.media.visual import Modality, Visual
from megatron_patch.data.record import ImageEntry, Settings, Turn, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.models.common.processor import StopTokens, read_template, reading_files, warn_of_unused, without_row
from megatron_patch.models.grounding.forms import BoxTokens, Grounding
from megatron_patch.models.qwen2_vl.budgets import Budgets
from megatron_patch.models.qwen2_vl.positions import mrope_positions
from megatron_patch.models.qwen2_vl.processor_files import ProcessorFiles


class Qwen2VLInputs:
    grounding: Grounding = BoxTokens(scale=1000)
    start_ids: tuple[int, ...] = ()
    _files_class = ProcessorFiles

    def __init__(self, folder: Path, data: DataConfig) -> None:
        data.validate()
        data.refuse(TILE_KEYS, "it is for models that cut tiles. Remove it; data.max_pixels sizes this model's images")
        folder = Path(folder)
        with reading_files(folder):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._files = self._files_class(folder, config.vision_config)
            self.chat_template = read_template(folder)
            self._stops = StopTokens(folder)

        added = self.tokenizer.get_added_vocab()
        for name, key in _CONFIG_KEYS.items():
            if added.get(name) != getattr(config, key):
                raise UserError(
                    f"In {folder}, config.json has {key}={getattr(config, key)}, but the tokenizer gives {name} the "
                    f"id {added.get(name)}. Copy the tokenizer files that belong to this model."
                )
        self.placeholder_ids: dict[Modality, int] = {"image": config.image_token_id, "video": config.video_token_id}
        self.media_marks: dict[str, Modality] = {"<|image_pad|>": "image", "<|video_pad|>": "video"}
        self.end_of_document_id: int = added.get("<|endoftext|>", self.tokenizer.eos_token_id)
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

    def arrange(self, turns: list[Turn]) -> list[Turn]:
        return turns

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

    def export_patches(self) -> Patches:
        stops = self._stops.patches(self.tokenizer, self.chat_template, self.end_of_document_id)
        return self._files.patches(self._exported_budgets) | stops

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
