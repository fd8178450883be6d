"""The tower of Qwen2-VL and Qwen2.5-VL, which differ only in their sizes and windows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patch.models.common.architecture import TowerShape
from megatron_patch.models.common.attention import Segments, to_device
from megatron_patch.models.common.blocks import Plan
from megatron_patch.models.common.frames import Frames
from megatron_patch.models.common.rotary import Rotary
from megatron_patch.models.common.tower import Merger, PatchEmbedding, Tower
from megatron_patch.runtime.groups import Groups


@dataclass(frozen=True)
class FramePlan:
    order: Tensor  #: [tokens], window by window, with windows of one size next to each other
    window_lengths: list[int]  #: in patches
    coordinates: Tensor  #: [patches, 2], row and column, in that order


@functools.lru_cache(maxsize=1024)
def plan_frame(shape: TowerShape, height: int, width: int) -> FramePlan:
    merge = shape.merge
    tokens = torch.arange(height * width // merge**2).view(height // merge, width // merge)
    heights, widths = ([side // merge for side in shape.window_sides(extent)] for extent in (height, width))
    windows = [window.flatten() for band in tokens.split(heights) for window in band.split(widths, dim=1)]
    windows.sort(key=len, reverse=True)
    order = torch.cat(windows)
    # Patches arrive token by token, and row by row within a token.
    grid = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    by_token = grid.view(height // merge, merge, width // merge, merge, 2).transpose(1, 2).reshape(-1, merge**2, 2)
    return FramePlan(order, [len(window) * merge**2 for window in windows], by_token[order].flatten(0, 1))


class QwenTower(Tower):
    def __init__(
        self, shape: TowerShape, groups: Groups, mean: Sequence[float], std: Sequence[float], patch_bias: bool = False
    ) -> None:
        super().__init__(shape, groups)
        self.patch_embedding = PatchEmbedding(shape, mean, std, self.config.params_dtype, patch_bias)
        self.blocks = self.build_blocks()
        self.projector = Merger(shape, groups, self.tp_group)
        half = shape.head_dim // 2  # rows turn one half of the frequencies, columns the other
        exponents = torch.arange(0, half, 2, dtype=torch.float32) / half
        self._frequencies = (1.0 / shape.rope_theta**exponents).to(groups.device)

    def features(self, media: list[Frames]) -> Tensor:
        shape, device = self.shape, self.groups.device
        plans = [plan_frame(shape, *grid) for frames in media for grid in frames.grids]
        hidden, attention = self.embed(media), self.attention(plans)
        if not shape.window:
            return self.transform(hidden, attention)[0].view(-1, shape.merged_hidden)
        starts = torch.tensor([0, *(len(plan.order) for plan in plans)]).cumsum(0)
        order = torch.cat([plan.order + start for plan, start in zip(plans, starts, strict=False)])
        by_window = hidden.view(len(order), -1).index_select(0, to_device(order, device)).view_as(hidden)
        tokens = self.transform(by_window, attention)[0].view(-1, shape.merged_hidden)
        return tokens.index_select(0, to_device(order.argsort(), device))

    def embed(self, media: list[Frames]) -> Tensor:
        return torch.cat([self.patch_embedding(frames.patches) for frames in media])

    def attention(self, plans: list[FramePlan]) -> Plan:
        device, coordinates = self.groups.device, torch.cat([plan.coordinates for plan in plans])
        padding = self.padding(len(coordinates))
        coordinates = to_device(F.pad(coordinates, (0, 0, 0, sum(padding))), device)
        frames = Segments([len(plan.coordinates) for plan in plans] + padding, device)
        return Plan(
            rotary=Rotary((coordinates[..., None] * self._frequencies).flatten(1)),
            segments=Segments([length for plan in plans for length in plan.window_lengths] + padding, device),
            by_layer=dict.fromkeys(self.shape.full_attention_layers, frames),
            causal=False,
        )
