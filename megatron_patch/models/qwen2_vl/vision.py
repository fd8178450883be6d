"""The tower of Qwen2-VL and Qwen2.5-VL, which differ only in their sizes and windows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from megatron_patch.models.common.architecture import TowerShape
from megatron_patch.models.common.attention import AttentionPlan, Rotary, Segments, to_device
from megatron_patch.models.common.norm import build_norm
from megatron_patch.models.common.patch_embedding import PatchEmbedding
from megatron_patch.models.common.stack import linear_layers, stack_config, stack_spec
from megatron_patch.models.common.tower import Frames, Tower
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


class Merger(MegatronModule):
    """Turns each square of patches into one token of the decoder's width."""

    def __init__(self, shape: TowerShape, groups: Groups, tp_group: Any) -> None:
        sizes = replace(shape, hidden=shape.out_hidden, gated=False, activation="gelu")
        parallel = {"tensor_model_parallel_size": tp_group.size(), "sequence_parallel": False}
        super().__init__(stack_config(sizes, groups.layout, ffn_hidden_size=shape.merged_hidden, **parallel))
        self.tp_group, self.width = tp_group, shape.merged_hidden
        self.norm = build_norm(self.config, shape.hidden, shape.norm_eps)
        linears = MLPSubmodules(*linear_layers(groups.layout))
        self.mlp = MLP(self.config, linears, input_size=self.width, ffn_hidden_size=self.width, tp_group=tp_group)

    def forward(self, patches: Tensor) -> Tensor:
        output, bias = self.mlp(self.norm(patches).view(-1, 1, self.width))
        return output[:, 0] + bias


class QwenTower(Tower):
    def __init__(self, shape: TowerShape, groups: Groups, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(shape, groups)
        self.patch_embedding = PatchEmbedding(shape, mean, std, self.config.params_dtype)
        spec = stack_spec(shape.layers, groups.layout, final_norm=False)
        self.blocks = TransformerBlock(self.config, spec, pg_collection=self.pg_collection)
        self.projector = Merger(shape, groups, self.tp_group)
        half = shape.head_dim // 2  # rows turn one half of the frequencies, columns the other
        exponents = torch.arange(0, half, 2, dtype=torch.float32) / half
        self._frequencies = (1.0 / shape.rope_theta**exponents).to(groups.device)

    def encode(self, media: list[Frames]) -> Tensor:
        shape, device = self.shape, self.groups.device
        plans = [plan_frame(shape, *grid) for frames in media for grid in frames.grids]
        hidden = torch.cat([self.patch_embedding(frames.patches) for frames in media if frames.grids])
        if not shape.window:
            return self.projector(self._transform(hidden, plans))
        starts = torch.tensor([0, *(len(plan.order) for plan in plans)]).cumsum(0)
        order = torch.cat([plan.order + start for plan, start in zip(plans, starts, strict=False)])
        by_window = hidden.view(len(order), -1).index_select(0, to_device(order, device)).view_as(hidden)
        tokens = self.projector(self._transform(by_window, plans))
        return tokens.index_select(0, to_device(order.argsort(), device))

    def _transform(self, hidden: Tensor, plans: list[FramePlan]) -> Tensor:
        """[patches, hidden] -> the same"""
        device, patches, split = hidden.device, len(hidden), self.config.sequence_parallel
        padding = -patches % self.tp_group.size() if split else 0
        extra = [padding] if padding else []  # a segment of its own
        coordinates = F.pad(torch.cat([plan.coordinates for plan in plans]), (0, 0, 0, padding))
        angles = (to_device(coordinates, device)[..., None] * self._frequencies).flatten(1)
        frames = Segments([len(plan.coordinates) for plan in plans] + extra, device)
        attention = AttentionPlan(
            rotary=Rotary(angles, torch.float32),
            segments=Segments([length for plan in plans for length in plan.window_lengths] + extra, device),
            by_layer=dict.fromkeys(self.shape.full_attention_layers, frames),
            causal=False,
        )
        hidden = hidden[:, None]
        if split:
            padded = F.pad(hidden, (0, 0, 0, 0, 0, padding))
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(padded, self.tp_group)
        hidden = self.blocks(hidden, attention_mask=None, packed_seq_params=attention)
        if split:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp_group)[:patches]
        return hidden.squeeze(1)
