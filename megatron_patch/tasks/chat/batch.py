"""A micro-batch of the chat task."""

from typing import Any

import torch
from megatron.energon import Batch as EnergonBatch
from megatron.energon.edataclass import edataclass

from megatron_patch.data.media.visual import PatchFormat

IGNORED = -100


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
        arguments: dict[str, Any] = {
            "input_ids": self.text,
            "labels": labels,
            "mm_token_type_ids": self.image_input_mask.long() + 2 * self.video_input_mask.long(),
            **self._attention_arguments(),
        }
        if len(self.imgs):
            arguments["pixel_values"] = self._normalised(self.imgs)
            arguments["image_grid_thw"] = self.image_thw_grids
        if len(self.videos):
            arguments["pixel_values_videos"] = self._normalised(self.videos)
            arguments["video_grid_thw"] = self.video_thw_grids
            if self.patch_format.timed:
                arguments["second_per_grid_ts"] = self.second_per_grid_ts
        return arguments

    def _attention_arguments(self) -> dict[str, Any]:
        width, device = self.text.shape[1], self.text.device
        if all(len(lengths) == 1 for lengths in self.sample_lengths):
            return {"attention_mask": (torch.arange(width) < torch.tensor(self.sample_lengths)).long().to(device)}
        # transformers keeps packed samples apart only with a first row of restarting positions, no mask and no cache.
        restarting = [torch.cat([torch.arange(n) for n in (*row, width - sum(row))]) for row in self.sample_lengths]
        position_ids = torch.cat([torch.stack(restarting)[None].to(device), self.position_ids])
        return {"position_ids": position_ids, "use_cache": False}

    def _normalised(self, patches: torch.Tensor) -> torch.Tensor:
        form = self.patch_format
        mean, std = (torch.tensor(values, device=patches.device).view(3, 1, 1) for values in (form.mean, form.std))
        levels = patches.view(len(patches), 3, -1, form.patch_size**2)
        return ((levels - mean) / std).expand(-1, -1, form.temporal_patch_size, -1).flatten(1)
