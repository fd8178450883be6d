"""Qwen3-VL's tower: Qwen2-VL's with learned positions, and with DeepStack features from some of its layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patch.families.qwen2_vl.vision import QwenTower, plan_frame
from megatron_patch.families.qwen3_vl.family import DeepStackShape
from megatron_patch.models.common.frames import Frames
from megatron_patch.models.common.tower import Merger
from megatron_patch.runtime.groups import Groups


class PositionTable(torch.nn.Module):
    """A square table, stretched over each frame from corner to corner."""

    def __init__(self, shape: DeepStackShape, dtype: torch.dtype) -> None:
        super().__init__()
        self.side, self.merge = shape.table_side, shape.merge
        self.weight = torch.nn.Parameter(torch.empty(self.side**2, shape.hidden, dtype=dtype))

    def forward(self, grids: list[tuple[int, int]]) -> Tensor:
        """-> [patches, hidden], in the patches' order"""
        table = self.weight.float().view(self.side, self.side, -1)
        stretched = {grid: self._stretch(table, *grid) for grid in dict.fromkeys(grids)}
        return torch.cat([stretched[grid] for grid in grids])

    def _stretch(self, table: Tensor, height: int, width: int) -> Tensor:
        # Two products, since the backward pass of `interpolate` is not deterministic on a GPU.
        rows, columns = (self._shares(size, table.device) for size in (height, width))
        grid = columns @ (rows @ table.flatten(1)).view(height, self.side, -1)
        squares = grid.view(height // self.merge, self.merge, width // self.merge, self.merge, -1).transpose(1, 2)
        return squares.flatten(0, 3).to(self.weight.dtype)

    def _shares(self, size: int, device: torch.device) -> Tensor:
        """[size, side]: how much each line of the table gives to each line of the frame."""
        places = torch.arange(size, device=device) * (self.side - 1) / max(size - 1, 1)
        return F.relu(1 - (places[:, None] - torch.arange(self.side, device=device)).abs())


class DeepStackTower(QwenTower):
    shape: DeepStackShape

    def __init__(self, shape: DeepStackShape, groups: Groups, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(shape, groups, mean, std, patch_bias=True)
        self.positions = PositionTable(shape, self.config.params_dtype)
        for n in range(len(shape.taps)):  # Megatron would take the shards in a ModuleList for whole tensors
            self.projector.add_module(f"deepstack_{n}", Merger(shape, groups, self.tp_group, norm_squares=True))

    def features(self, media: list[Frames]) -> Tensor:
        """[tokens, the last layer's output and then the tapped layers', lowest first]"""
        grids = [grid for frames in media for grid in frames.grids]
        plan = self.attention([plan_frame(self.shape, *grid) for grid in grids])
        outputs = self.transform(self.embed(media) + self.positions(grids), plan, self.shape.taps)
        return torch.cat([output.view(-1, self.shape.merged_hidden) for output in outputs], dim=1)

    def project(self, features: Tensor) -> Tensor:
        taps = self.shape.taps
        deep = [self.projector.get_submodule(f"deepstack_{taps.index(layer)}") for layer in sorted(taps)]
        parts = zip([self.projector, *deep], features.split(self.shape.merged_hidden, dim=1), strict=True)
        return torch.cat([merger(part) for merger, part in parts], dim=1)
