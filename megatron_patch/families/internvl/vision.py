"""InternViT, the pixel shuffle and the projector."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megatron_patch.families.internvl.config import InternViTShape
from megatron_patch.models.common.attention import AttentionPlan, Segments
from megatron_patch.models.common.tower import Frames, Merger, PatchEmbedding, Tower
from megatron_patch.runtime.groups import Groups


@dataclass(kw_only=True)
class TilePlan(AttentionPlan):
    used_layers: int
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


class InternLayer(TransformerLayer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.self_attn_bda, self.mlp_bda = ScaledAdd(self.config), ScaledAdd(self.config)

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
        plan: TilePlan = options["packed_seq_params"]
        if self.layer_number > plan.used_layers:
            return hidden_states, None
        kept = (None, None) if plan.kept is None else plan.kept[self.layer_number - 1]
        self.self_attn_bda.kept, self.mlp_bda.kept = kept
        return super().forward(hidden_states, *arguments, **options)


class InternViT(Tower):
    """Patches arrive square by square, and attention does not mind their order. So with the position table in that
    order too, the pixel shuffle is a mere view."""

    shape: InternViTShape

    def __init__(
        self, shape: InternViTShape, groups: Groups, mean: Sequence[float], std: Sequence[float], drop_path: float
    ) -> None:
        super().__init__(shape, groups)
        dtype, self.drop_path = self.config.params_dtype, drop_path
        self.smallest_grid = (shape.side, shape.side)
        self.class_token = torch.nn.Parameter(torch.empty(1, shape.hidden, dtype=dtype))
        self.positions = torch.nn.Parameter(torch.empty(1, (1 + shape.side**2) * shape.hidden, dtype=dtype))
        self.patch_embedding = PatchEmbedding(shape, mean, std, dtype, bias=True)
        self.blocks = self.build_blocks(layer_class=InternLayer)
        self.projector = Merger(shape.projector, groups, self.tp_group, norm_squares=True)

    def encode(self, media: list[Frames]) -> Tensor:
        shape = self.shape
        width, merge, squares = shape.hidden, shape.merge, shape.side // shape.merge
        patches = torch.cat([self.patch_embedding(frames.patches) for frames in media if frames.grids])
        first, grid = self.positions.view(-1, width).split([1, shape.side**2])
        tiles = patches.view(-1, shape.side**2, width) + self.by_square(grid, shape.side)
        hidden = torch.cat([(self.class_token + first).expand(len(tiles), 1, width), tiles], dim=1)
        (output,) = self.transform(hidden.flatten(0, 1), self._plan(*hidden.shape[:2]))
        cells = output.view_as(hidden)[:, 1:].unflatten(1, (squares, squares, merge**2))
        return self.projector(cells.transpose(1, 2) if shape.by_columns else cells)

    def _plan(self, tiles: int, rows_each: int) -> TilePlan:
        lengths = [rows_each] * tiles + self.padding(tiles * rows_each)
        kept = None
        if self.training and self.drop_path:
            owners = (torch.arange(sum(lengths), device=self.groups.device) // rows_each).clamp(max=tiles - 1)
            if self.config.sequence_parallel:
                owners = owners.chunk(self.tp_group.size())[self.tp_group.rank()]
            kept = self._draw_kept(tiles)[:, :, owners, None, None]
        segments = Segments(lengths, self.groups.device)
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
