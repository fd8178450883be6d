"""What the chat task needs from a model family."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from megatron_patch.data.media.pixels import Member
from megatron_patch.data.media.visual import Modality, PatchFormat, Visual
from megatron_patch.data.record import ImageEntry, VideoEntry


class ChatInputs(Protocol):
    tokenizer: Any  #: of transformers
    chat_template: str | None
    placeholder_ids: dict[Modality, int]  #: the template writes one, which is repeated for each of the visual's tokens
    media_start_ids: tuple[int, ...]  #: what surrounds the placeholders where there is no template
    media_end_ids: tuple[int, ...]
    end_of_document_id: int
    control_ids: frozenset[int]  #: tokens that users' text must never produce
    pixel_mean: tuple[float, float, float]  #: normalised = (uint8 - mean) / std
    pixel_std: tuple[float, float, float]
    patch_format: PatchFormat

    def plan_media(self, entries: Sequence[ImageEntry | VideoEntry], room: int) -> tuple[list[Visual], bool]:
        """Sizes that total at most `room` tokens where the budgets allow it, and whether that took shrinking."""

    def frames(self, visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
        """Decoded and resized: uint8 [3, height, width] each. Raises MediaError."""

    def write_patches(self, visual: Visual, frames: list[torch.Tensor], out: torch.Tensor) -> None:
        """Fills the visual's part of a batch: uint8 [patches, values]."""

    def positions(self, length: int, spans: Sequence[tuple[int, Visual]]) -> np.ndarray:
        """int64 [3, length]. A span is the index of a visual's first token, and the visual."""

    def export_patches(self) -> dict[str, dict[str, Any]]:
        """File name -> top-level JSON keys to set, so that the export's processor has the budgets of training."""
