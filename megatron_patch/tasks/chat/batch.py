"""A micro-batch of the chat task."""

from typing import Any

import torch
from megatron.energon import Batch as EnergonBatch
from megatron.energon import edataclass

from megatron_patch.data.media.patch_format import PatchFormat
from megatron_patch.models.common.labels import IGNORED


@edataclass
class Batch(EnergonBatch):
    """Media come in the order of their placeholders, row by row. Absent media are empty tensors."""

    imgs: torch.Tensor  #: uint8 [patches, 3 * p * p], without the temporal copy
    videos: torch.Tensor  #: uint8 [patches, 3 * t * p * p]
    image_thw_grids: torch.Tensor  #: int64 [images, 3]
    video_thw_grids: torch.Tensor  #: int64 [videos, 3]
    second_per_grid_ts: torch.Tensor  #: float32 [videos]
    image_input_mask: torch.Tensor  #: bool [rows, s]
    video_input_mask: torch.Tensor  #: bool [rows, s]
    text: torch.Tensor  #: int64 [rows, s], padded on the right
    target: torch.Tensor  #: int64 [rows, s]: the next token, or IGNORED
    position_ids: torch.Tensor  #: int64 [3, rows, s], from 0 in each sample, and 0 in the padding
    sample_lengths: list[list[int]]  #: per row, the length of each sample in it
    patch_format: PatchFormat

    def to_transformers(self) -> dict[str, Any]:
        """The keyword arguments of the transformers model."""
        labels = torch.full_like(self.target, IGNORED)
        labels[:, 1:] = self.target[:, :-1]
        media = self.patch_format.media_arguments(self)
        return {"input_ids": self.text, "labels": labels, **media, **self._attention_arguments()}

    def _attention_arguments(self) -> dict[str, Any]:
        width, device = self.text.shape[1], self.text.device
        if all(len(lengths) == 1 for lengths in self.sample_lengths):
            return {"attention_mask": (torch.arange(width) < torch.tensor(self.sample_lengths)).long().to(device)}
        # transformers keeps packed samples apart only with restarting positions, no mask and no cache.
        restarting = [torch.cat([torch.arange(n) for n in (*row, width - sum(row))]) for row in self.sample_lengths]
        position_ids = self.patch_format.packed_positions(torch.stack(restarting).to(device), self.position_ids)
        return {"position_ids": position_ids, "use_cache": False}
