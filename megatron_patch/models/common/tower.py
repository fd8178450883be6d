"""What vision towers share: their input, how frames are spread over ranks, a patch embedding and a projector."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as sum_gradient_over
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as sum_over
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import Tensor

from megatron_patch.checkpoint.mapping import as_rows
from megatron_patch.models.common.architecture import TowerShape, ViTShape
from megatron_patch.models.common.attention import Segments, to_device
from megatron_patch.models.common.blocks import Layer, Plan
from megatron_patch.models.common.frames import Frames, RepeatedFrames
from megatron_patch.models.common.stack import Backend, stack_config, stack_spec
from megatron_patch.runtime.groups import Groups


class Tower(MegatronModule, ABC):
    """Either sharded over the tensor-parallel ranks, or whole on each of them with the frames shared out.

    Frames are always shared out over context-parallel ranks. Subclasses build on `self.pg_collection` and implement
    `features` and `project`; modules under `projector` are the part that `model.freeze` calls by that name.
    """

    recomputed = 0  #: its layers that the next micro-batch recomputes
    is_random = False  #: whether training gives a frame other features each time

    def __init__(self, shape: TowerShape, groups: Groups) -> None:
        replicated = groups.layout.replicated_tower
        unsharded = {"tensor_model_parallel_size": 1, "sequence_parallel": False} if replicated else {}
        super().__init__(stack_config(shape, groups.layout, **unsharded))
        self.shape, self.groups = shape, groups
        self.smallest_grid = (shape.merge, shape.merge)  #: of a frame that `encode` takes
        self.repeats = RepeatedFrames(shape)
        self.pg_collection = copy.copy(groups.megatron)
        self.pg_collection.cp = groups.alone
        self.pg_collection.tp = self.tp_group = groups.alone if replicated else groups.megatron.tp

    @abstractmethod
    def features(self, media: list[Frames]) -> Tensor:
        """[tokens, any width] for all the frames, in order: all of the work before the projector."""

    def project(self, features: Tensor) -> Tensor:
        """-> [tokens, out_hidden]

        It may be several times as wide. The decoder's first layers then each add a further part to their output.
        """
        return self.projector(features)

    def encode(self, media: list[Frames]) -> Tensor:
        if (self.is_random and self.training) or not all(frames.digests for frames in media):
            return self.project(self.features(media))
        return self.project(self.repeats.features(media, self.features))

    def build_blocks(self, final_norm: bool = False, layer_class: type[Layer] = Layer) -> TransformerBlock:
        """What `transform` expects as `self.blocks`."""
        spec = stack_spec(self.shape, self.groups.layout, final_norm=final_norm, layer_class=layer_class)
        return TransformerBlock(self.config, spec, pg_collection=self.pg_collection)

    def padding(self, rows: int) -> list[int]:
        """The segment, if any, that `transform` appends to this many rows so that they divide over the ranks."""
        padding = -rows % self.tp_group.size() if self.config.sequence_parallel else 0
        return [padding] if padding else []

    def transform(self, hidden: Tensor, plan: Plan, taps: Collection[int] = ()) -> list[Tensor]:
        """[rows, hidden] through `self.blocks`: their output, then those of the layers in `taps`, lowest first.

        `plan` must cover the `padding` too.
        """
        rows, split, hidden = len(hidden), self.config.sequence_parallel, hidden[:, None]
        if split:
            padded = F.pad(hidden, (0, 0, 0, 0, 0, sum(self.padding(rows))))
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(padded, self.tp_group)
        plan.recomputed = self.recomputed
        result = self.blocks(hidden, attention_mask=None, packed_seq_params=plan, extract_layer_indices=set(taps))
        outputs = [result[0], *result[1]] if taps else [result]
        if split:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            outputs = [gather(output, False, self.tp_group)[:rows] for output in outputs]
        return [output.squeeze(1) for output in outputs]

    def mark_replicas(self) -> None:
        """Call it once the parameters exist."""
        if self.groups.layout.replicated_tower:
            for parameter in self.parameters():
                parameter.sum_gradients_across_tp_domain = True  # each rank saw other frames
                parameter.tensor_model_parallel = False  # or the gradient norm would count every copy

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None) -> dict:
        entries = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        if not self.groups.layout.replicated_tower:
            return entries
        replica = (0, self.groups.megatron.tp.rank(), self.groups.megatron.dp_cp.rank())
        return {name: replace(entry, replica_id=replica) for name, entry in entries.items()}

    def forward(self, media: list[Frames]) -> Tensor:
        """Every frame's features, on every rank of the stage."""
        layout, megatron = self.groups.layout, self.groups.megatron
        sharers = layout.tensor if layout.replicated_tower else 1
        grids = [grid for frames in media for grid in frames.grids]
        if sharers * layout.context == 1 or not grids:
            return self._encode_any(media)
        me = megatron.cp.rank() * sharers + megatron.tp.rank() % sharers
        owners = self.shape.frame_owners(grids, sharers * layout.context)
        mine = iter(owner == me for owner in owners)
        features = self._encode_any([frames.select([next(mine) for _ in frames.grids]) for frames in media])
        tokens = torch.tensor([self.shape.frame_tokens(*grid) for grid in grids])
        rows = (torch.tensor(owners).repeat_interleave(tokens) == me).nonzero()[:, 0]
        everyone = features.new_zeros(int(tokens.sum()), features.shape[1])
        everyone = everyone.index_copy(0, to_device(rows, features.device), features)
        if sharers > 1:  # these ranks will all get the same gradient back
            everyone = sum_over(everyone, megatron.tp)
        if layout.context > 1:  # these will each get the gradient of their own tokens
            everyone = sum_gradient_over(sum_over(everyone, megatron.cp), megatron.cp)
        return everyone

    def _encode_any(self, media: list[Frames]) -> Tensor:
        if any(frames.grids for frames in media):
            return self.encode([frames for frames in media if frames.grids])
        # No rows, but a graph through every weight: this rank must join the others' collectives in the backward pass.
        (height, width), values = self.smallest_grid, self.shape.channels * self.shape.patch**2
        blank = torch.zeros(height * width, values, dtype=torch.uint8, device=self.groups.device)
        return self.encode([Frames(blank, [self.smallest_grid])])[:0]


class PatchEmbedding(torch.nn.Module):
    """A convolution as one matrix multiply on uint8 patches.

    Normalisation, and the repeat of a still image in time, are folded into the weight at each call. The fold is
    differentiable, so the stored weight and its gradient are those of the convolution.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, shape: TowerShape, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype, bias: bool = False
    ) -> None:
        """`mean` and `std` are per channel, in 0-255 units."""
        super().__init__()
        self.kernel = (shape.channels, shape.temporal_patch, shape.patch**2)
        values = shape.channels * shape.temporal_patch * shape.patch**2
        self.weight = torch.nn.Parameter(torch.empty(shape.hidden, values, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.empty(shape.hidden, dtype=dtype)) if bias else None
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32)[:, None], persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32)[:, None], persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        """uint8 [patches, channels * (time) * patch * patch] -> [patches, hidden]"""
        channels, dtype = self.kernel[0], self.weight.dtype
        weight = self.weight.float().unflatten(1, self.kernel)
        if patches.shape[1] < self.weight.shape[1]:
            weight = weight.sum(dim=2)
        weight = weight.flatten(2) / self.std
        # Whole levels are taken off the pixels, which is exact even in bf16. Left to the bias, they would have to
        # cancel against a large product, and lose precision.
        levels = self.mean.round()
        centred = patches.unflatten(1, (channels, -1)).to(dtype).sub_(levels.to(dtype))
        bias = (weight * (levels - self.mean)).sum(dim=(1, 2))
        if self.bias is not None:
            bias = bias + self.bias
        return F.linear(centred.flatten(1), weight.flatten(1).to(dtype), bias.to(dtype))


class Merger(MegatronModule):
    """Turns each square of patches into one token of the decoder's width: a norm, then two layers with a GELU."""

    def __init__(self, shape: TowerShape, groups: Groups, tp_group: Any, *, norm_squares: bool = False) -> None:
        """The norm is of the kind that `shape` names, over each patch or, with `norm_squares`, over each square."""
        sizes = replace(shape, hidden=shape.out_hidden, gated=False, activation="gelu")
        parallel = {"tensor_model_parallel_size": tp_group.size(), "sequence_parallel": False}
        inner = shape.projector_hidden
        super().__init__(stack_config(sizes, groups.layout, ffn_hidden_size=inner, **parallel))
        self.tp_group, self.width = tp_group, shape.merged_hidden
        self.norm_width = self.width if norm_squares else shape.hidden
        backend = Backend(groups.layout)
        self.norm = backend.norm(self.config, self.norm_width, shape.norm_eps)
        linears = backend.mlp_linears()
        self.mlp = MLP(self.config, linears, input_size=self.width, ffn_hidden_size=inner, tp_group=tp_group)

    def forward(self, patches: Tensor) -> Tensor:
        """[patches, hidden], square by square -> [tokens, out_hidden]"""
        output, _ = self.mlp(self.norm(patches.reshape(-1, self.norm_width)).view(-1, 1, self.width))
        return output.squeeze(1)


@dataclass(kw_only=True)
class ViTPlan(Plan):
    used_layers: int


class ViTLayer(Layer):
    def forward(self, hidden: Tensor, packed_seq_params: ViTPlan, **_: Any) -> tuple[Tensor, None]:
        if self.layer_number > packed_seq_params.used_layers:
            return hidden, None
        return super().forward(hidden, packed_seq_params)


class ViT(Tower):
    """A subclass adds `projector`, which takes [tokens, merged_hidden].

    Patches arrive square by square, and attention does not mind their order. So with the position table in that order
    too, a pixel shuffle is a mere view.
    """

    shape: ViTShape
    layer_class = ViTLayer

    def __init__(self, shape: ViTShape, groups: Groups, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(shape, groups)
        dtype = self.config.params_dtype
        self.smallest_grid = (shape.side, shape.side)
        if shape.class_token:
            self.class_token = torch.nn.Parameter(torch.empty(as_rows(shape.stored_class_token), dtype=dtype))
        self.positions = torch.nn.Parameter(torch.empty(as_rows(shape.stored_positions), dtype=dtype))
        self.patch_embedding = PatchEmbedding(shape, mean, std, dtype, shape.patch_bias)
        self.blocks = self.build_blocks(shape.final_norm, self.layer_class)

    def features(self, media: list[Frames]) -> Tensor:
        """[tokens, merged_hidden], after the selected layer"""
        hidden = self.embed(media)
        (output,) = self.transform(hidden.flatten(0, 1), self.plan(*hidden.shape[:2]))
        first = int(self.shape.class_token and not self.shape.keeps_class_token)
        return output.view_as(hidden)[:, first:].reshape(-1, self.shape.merged_hidden)

    def embed(self, media: list[Frames]) -> Tensor:
        """[tiles, any class token and then the patches, hidden]"""
        shape = self.shape
        width, merge, squares = shape.hidden, shape.merge, shape.side // shape.merge
        patches = torch.cat([self.patch_embedding(frames.patches) for frames in media])
        first, by_row = self.positions.view(-1, width).split([int(shape.class_token), shape.side**2])
        by_square = by_row.view(squares, merge, squares, merge, width).transpose(1, 2).flatten(0, 3)
        tiles = patches.view(-1, shape.side**2, width) + by_square
        if not shape.class_token:
            return tiles
        return torch.cat([(self.class_token + first).expand(len(tiles), 1, width), tiles], dim=1)

    def plan(self, tiles: int, rows_each: int) -> ViTPlan:
        segments = Segments([rows_each] * tiles + self.padding(tiles * rows_each), self.groups.device)
        return ViTPlan(segments=segments, causal=False, used_layers=self.shape.used_layers)
