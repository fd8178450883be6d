"""How a batch's uint8 patches become the inputs of a family's transformers model."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch


class BatchMedia(Protocol):
    """The media of a batch."""

    imgs: torch.Tensor
    videos: torch.Tensor
    image_thw_grids: torch.Tensor
    video_thw_grids: torch.Tensor
    second_per_grid_ts: torch.Tensor
    image_input_mask: torch.Tensor
    video_input_mask: torch.Tensor


@dataclass(frozen=True)
class PatchFormat:
    """Flat patches with their grids, and positions on three axes. A family that takes anything else subclasses it."""

    patch_size: int
    temporal_patch_size: int
    mean: tuple[float, float, float]  #: in 0-255 units
    std: tuple[float, float, float]
    timed: bool = False  #: whether the model takes `second_per_grid_ts`

    def media_arguments(self, batch: BatchMedia) -> dict[str, Any]:
        arguments = {"mm_token_type_ids": batch.image_input_mask.long() + 2 * batch.video_input_mask.long()}
        if len(batch.imgs):
            arguments["pixel_values"] = self.normalised(batch.imgs)
            arguments["image_grid_thw"] = batch.image_thw_grids
        if len(batch.videos):
            arguments["pixel_values_videos"] = self.normalised(batch.videos)
            arguments["video_grid_thw"] = batch.video_thw_grids
            if self.timed:
                arguments["second_per_grid_ts"] = batch.second_per_grid_ts
        return arguments

    def packed_positions(self, restarting: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """From each token's index in its sample, [rows, s], and the batch's positions, [3, rows, s]."""
        return torch.cat([restarting[None], positions])

    def normalised(self, patches: torch.Tensor) -> torch.Tensor:
        """float32 [patches, 3 * t * p * p]."""
        mean, std = (torch.tensor(values, device=patches.device).view(3, 1, 1) for values in (self.mean, self.std))
        levels = patches.view(len(patches), 3, -1, self.patch_size**2)
        return ((levels - mean) / std).expand(-1, -1, self.temporal_patch_size, -1).flatten(1)


@dataclass(frozen=True, kw_only=True)
class TileFormat(PatchFormat):
    """Whole tiles, of images and videos alike in the order of their placeholders, and positions on one axis."""

    patches: int  #: along each side of a tile
    merge: int  #: along each side of a token

    def media_arguments(self, batch: BatchMedia) -> dict[str, Any]:
        tiles = self.tiles(batch)
        return {"pixel_values": tiles} if len(tiles) else {}

    def packed_positions(self, restarting: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return restarting

    def tiles(self, batch: BatchMedia) -> torch.Tensor:
        """float32 [tiles, 3, side, side]"""
        size, merge, side = self.patch_size, self.merge, self.patches * self.patch_size
        patches = batch.imgs
        if len(batch.videos):
            placeholders = batch.image_input_mask | batch.video_input_mask
            in_video = batch.video_input_mask[placeholders].repeat_interleave(merge**2)
            patches = batch.imgs.new_empty(len(in_video), batch.imgs.shape[1])
            patches[~in_video], patches[in_video] = batch.imgs, batch.videos
        if not len(patches):
            return torch.empty(0, 3, side, side)
        tokens = self.patches // merge
        cells = self.normalised(patches).view(-1, tokens, tokens, merge, merge, 3, size, size)
        return cells.permute(0, 5, 1, 3, 6, 2, 4, 7).reshape(-1, 3, side, side)
