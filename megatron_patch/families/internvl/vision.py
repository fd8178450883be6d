"""InternViT, the pixel shuffle and the projector."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor

from megatron_patch.families.internvl.config import InternViTShape
from megatron_patch.models.common.frames import Frames
from megatron_patch.models.common.tower import Merger, ViT, ViTLayer, ViTPlan
from megatron_patch.runtime.groups import Groups


@dataclass(kw_only=True)
class TilePlan(ViTPlan):
    #: Drop path: [layers, 2, this rank's rows, 1, 1], each branch's factor. Drawn ahead, so recomputation repeats it.
    kept: Tensor | None


class ScaledAdd(torch.nn.Module):
    """Layer scale and drop path, in the place of Megatron's bias-dropout-add."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.scale = torch.nn.Parameter(torch.empty(config.hidden_size, dtype=config.params_dtype))
        self.scale.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, residual: Tensor, branch: Tensor, kept: Tensor | None) -> Tensor:
        return torch.addcmul(residual, branch if kept is None else branch * kept, self.scale)


class InternLayer(ViTLayer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.self_attn_bda, self.mlp_bda = ScaledAdd(self.config), ScaledAdd(self.config)

    def attend(self, hidden: Tensor, plan: TilePlan) -> Tensor:
        branch, _ = self.self_attention(self.input_layernorm(hidden), plan)
        return self.self_attn_bda(hidden, branch, self._kept(plan, 0))

    def feed_forward(self, hidden: Tensor, plan: TilePlan) -> Tensor:
        branch, _ = self.mlp(self.pre_mlp_layernorm(hidden))
        return self.mlp_bda(hidden, branch, self._kept(plan, 1))

    def _kept(self, plan: TilePlan, branch: int) -> Tensor | None:
        return None if plan.kept is None else plan.kept[self.layer_number - 1, branch]


class InternViT(ViT):
    shape: InternViTShape
    layer_class = InternLayer

    def __init__(
        self, shape: InternViTShape, groups: Groups, mean: Sequence[float], std: Sequence[float], drop_path: float
    ) -> None:
        super().__init__(shape, groups, mean, std)
        self.drop_path, self.is_random = drop_path, drop_path > 0
        self.projector = Merger(shape.projector, groups, self.tp_group, norm_squares=True)

    def features(self, media: list[Frames]) -> Tensor:
        shape = self.shape
        squares = shape.side // shape.merge
        cells = super().features(media).unflatten(0, (-1, squares, squares))
        return (cells.transpose(1, 2) if shape.by_columns else cells).flatten(0, 2)

    def plan(self, tiles: int, rows_each: int) -> TilePlan:
        segments, kept = super().plan(tiles, rows_each).segments, None
        if self.training and self.drop_path:
            owners = (torch.arange(sum(segments.lengths), device=self.groups.device) // rows_each).clamp(max=tiles - 1)
            if self.config.sequence_parallel:
                owners = owners.chunk(self.tp_group.size())[self.tp_group.rank()]
            kept = self._draw_kept(tiles)[:, :, owners, None, None]
        return TilePlan(segments=segments, causal=False, used_layers=self.shape.used_layers, kept=kept)

    def _draw_kept(self, tiles: int) -> Tensor:
        """[layers, 2, tiles]: 0 for a branch that a tile skips, and otherwise one over the chance of keeping it."""
        device, layers = self.groups.device, self.shape.layers
        # Ranks that shard the tower must draw alike. Those that share out the tiles draw different numbers of values,
        # and must not put the generator that their decoder's dropout uses out of step.
        with get_cuda_rng_tracker().fork() if self.groups.layout.replicated_tower else contextlib.nullcontext():
            draws = torch.rand(layers, 2, tiles, device=device)
        chances = 1 - torch.linspace(0, self.drop_path, layers, device=device)[:, None, None]
        return ((draws < chances) / chances).to(self.config.params_dtype)
