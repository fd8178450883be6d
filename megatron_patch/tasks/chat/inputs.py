"""What the chat task needs from a model family."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.data.media.patch_format import PatchFormat
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.media.visual import Modality, Visual
from megatron_patch.data.record import ImageEntry, Settings, Turn, VideoEntry
from megatron_patch.models.grounding.forms import Grounding


class ChatInputs(Protocol):
    tokenizer: Any  #: of transformers
    chat_template: str | None
    media_marks: dict[str, Modality]  #: what the template writes for a medium, and `lay_out` replaces
    placeholder_ids: dict[Modality, int]  #: the tokens whose embeddings the tower's features replace
    start_ids: tuple[int, ...]  #: begin every sample, unless the template has written them
    end_of_document_id: int
    control_ids: frozenset[int]  #: tokens that users' text must never produce
    pixel_mean: tuple[float, float, float]  #: normalised = (uint8 - mean) / std
    pixel_std: tuple[float, float, float]
    patch_format: PatchFormat
    grounding: Grounding

    def arrange(self, turns: list[Turn]) -> list[Turn]:
        """Any change that the family's own trainer makes to a conversation before the template."""

    def media_plans(
        self,
        entries: Sequence[ImageEntry | VideoEntry],
        settings: Settings | None = None,
        rng: random.Random | None = None,
    ) -> Iterator[list[Visual]]:
        """The media at their budgets, and then ever smaller for as long as a budget may give way.

        Without `rng`, nothing is augmented or drawn.
        """

    def lay_out(self, visual: Visual, in_document: bool = False) -> str:
        """The text that stands for a visual. Its placeholders are later repeated, equally, to `visual.tokens`."""

    def frames(self, visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
        """Decoded and resized: uint8 [3, height, width] each. Raises MediaError."""

    def write_patches(self, visual: Visual, frames: list[torch.Tensor], out: torch.Tensor) -> None:
        """Fills the visual's part of a batch: uint8 [patches, values]."""

    def positions(self, ids: np.ndarray, spans: Sequence[tuple[int, Visual]]) -> np.ndarray:
        """int64 [3, length]. A span is the index of a visual's first token, and the visual."""

    def training_patches(self) -> Patches:
        """Give transformers' processor the budgets of training, as they were cut down to fit a row."""

    def export_patches(self) -> Patches:
        """Give an export the trained stop tokens and settings. Its budgets are the user's, or else the source's."""
