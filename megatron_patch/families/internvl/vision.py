"""InternViT, the pixel shuffle and the projector."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from torch import Tensor

from megatron_patch.families.internvl.config import InternViTShape
from megatron_patch.models.common.tower import Frames, Merger, ViT, ViTLayer, ViTPlan
from megatron_patch.runtime.groups import Groups


@dataclass(kw_only=True)
class TilePlan(ViTPlan):
    #: Drop path: [layers, 2, this rank's rows, 1, 1], each branch's factor. Drawn ahead, so recomputation repeats it.
    kept: Tensor | None


class ScaledAdd(torch.nn.Module):
    """Layer scale and drop path, in the place and with the two-step call of Megatron's bias-dropout-add."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.scale = torch.nn.Parameter(torch.empty(config.hidden_size, dtype=config.params_dtype))
        self.scale.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.kept: Tensor | None = None

    def forward(self, *_: Any) -> Callable[..., Tensor]:
        return self._add

    def _add(self, output_and_bias: tuple[Tensor, Tensor], residual: Tensor, _: float) -> Tensor:
        branch = torch.add(*output_and_bias)
        return torch.addcmul(residual, branch if self.kept is None else branch * self.kept, self.scale)


class InternLayer(ViTLayer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.self_attn_bda, self.mlp_bda = ScaledAdd(self.config), ScaledAdd(self.config)

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
        plan: TilePlan = options["packed_seq_params"]
        kept = (None, None) if plan.kept is None else plan.kept[self.layer_number - 1]
        self.self_attn_bda.kept, self.mlp_bda.kept = kept
        return super().forward(hidden_states, *arguments, **options)


class InternViT(ViT):
    shape: InternViTShape
    layer_class = InternLayer

    def __init__(
        self, shape: InternViTShape, groups: Groups, mean: Sequence[float], std: Sequence[float], drop_path: float
    ) -> None:
        super().__init__(shape, groups, mean, std)
        self.drop_path = drop_path
        self.projector = Merger(shape.projector, groups, self.tp_group, norm_squares=True)

    def encode(self, media: list[Frames]) -> Tensor:
        shape = self.shape
        squares = shape.side // shape.merge
        cells = self.features(media).unflatten(1, (squares, squares, shape.merge**2))
        return self.projector(cells.transpose(1, 2) if shape.by_columns else cells)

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
        device, replicas, layers = self.groups.device, self.groups.megatron.dp_cp, self.shape.layers
        # Ranks that shard the tower must draw alike. Those that share out the tiles draw different numbers of values,
        # and must not put the generator that their decoder's dropout uses out of step.
        with get_cuda_rng_tracker().fork() if self.groups.layout.replicated_tower else contextlib.nullcontext():
            draws = torch.rand(replicas.size(), layers, 2, tiles, device=device)  # replicas have the same seed
        chances = 1 - torch.linspace(0, self.drop_path, layers, device=device)[:, None, None]
        return ((draws[replicas.rank()] < chances) / chances).to(self.config.params_dtype)
