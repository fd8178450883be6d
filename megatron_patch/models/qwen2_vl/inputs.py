"""What the chat task needs from Qwen2-VL: tokenizer and template, media to patches, and positions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, ProcessorMixin

from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.pixels import Member, load_frames, patchify
from megatron_patch.data.media.visual import Modality, PatchFormat, Visual
from megatron_patch.data.record import ImageEntry, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.models.qwen2_vl.positions import mrope_positions
from megatron_patch.models.qwen2_vl.processor_files import ProcessorFiles


class Qwen2VLInputs:
    def __init__(self, folder: Path, data: DataConfig) -> None:
        data.validate()
        folder = Path(folder)
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder} has no config.json. Point model.path at a whole checkpoint.")
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._files = ProcessorFiles(folder, config.vision_config)
            template = ProcessorMixin.get_processor_dict(folder)[0].get("chat_template") or self.tokenizer.chat_template
        except (OSError, ValueError, KeyError) as error:
            raise UserError(
                f"The config, tokenizer or processor files of {folder} are missing or damaged. "
                f"Copy them from the original checkpoint. transformers says: {error}"
            ) from None
        self.chat_template: str | None = template.get("default") if isinstance(template, dict) else template

        added = self.tokenizer.get_added_vocab()
        for name, key in _CONFIG_KEYS.items():
            if added.get(name) != getattr(config, key):
                raise UserError(
                    f"In {folder}, config.json has {key}={getattr(config, key)}, but the tokenizer gives {name} the "
                    f"id {added.get(name)}. Copy the tokenizer files that belong to this model."
                )
        self.placeholder_ids: dict[Modality, int] = {"image": config.image_token_id, "video": config.video_token_id}
        self.media_start_ids: tuple[int, ...] = (added["<|vision_start|>"],)
        self.media_end_ids: tuple[int, ...] = (added["<|vision_end|>"],)
        self.end_of_document_id: int = added.get("<|endoftext|>", self.tokenizer.eos_token_id)
        self.control_ids = frozenset(added[name] for name in _CONTROL_TOKENS if name in added)

        self.budgets, self._shrinking = self._files.budgets(data)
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

    def plan_media(self, entries: Sequence[ImageEntry | VideoEntry], room: int) -> tuple[list[Visual], bool]:
        budgets = self.budgets
        visuals = planned = [budgets.plan(entry) for entry in entries]
        while sum(visual.tokens for visual in visuals) > room:
            smaller = self._shrinking.smaller(budgets, visuals)
            if smaller is None:
                break
            budgets, visuals = smaller, [smaller.plan(entry) for entry in entries]
        return visuals, visuals != planned

    def frames(self, visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
        return load_frames(visual, members, self._fast)

    def write_patches(self, visual: Visual, frames: list[torch.Tensor], out: torch.Tensor) -> None:
        frames_per_patch = self.budgets.temporal_patch_size if visual.modality == "video" else 1
        patchify(frames, self.budgets.patch_size, self.budgets.merge_size, frames_per_patch, out)

    def positions(self, length: int, spans: Sequence[tuple[int, Visual]]) -> np.ndarray:
        return mrope_positions(length, spans, self.budgets.merge_size, self._tokens_per_second)

    def export_patches(self) -> dict[str, dict[str, Any]]:
        return self._files.patches(self.budgets)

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
