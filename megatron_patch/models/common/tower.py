"""What every vision tower shares: its input, and how frames are dealt out over ranks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region as sum_gradient_over
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as sum_over
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megatron_patch.models.common.architecture import TowerShape
from megatron_patch.models.common.attention import AttentionPlan, to_device
from megatron_patch.models.common.stack import stack_config
from megatron_patch.runtime.groups import Groups


@dataclass(frozen=True)
class Frames:
    """Images, or the time steps of videos. No frame attends to another, so any subset can be encoded alone."""

    patches: Tensor  #: uint8 [patches, values]
    grids: list[tuple[int, int]]  #: each frame's height and width in patches

    def select(self, wanted: list[bool]) -> "Frames":
        pieces = self.patches.split([height * width for height, width in self.grids]) if self.grids else ()
        chosen = [index for index, keep in enumerate(wanted) if keep]
        return Frames(torch.cat([self.patches[:0], *(pieces[i] for i in chosen)]), [self.grids[i] for i in chosen])


class Tower(MegatronModule, ABC):
    """Either sharded over the tensor-parallel ranks, or whole on each of them with the frames shared out.

    Frames are always shared out over context-parallel ranks. Subclasses build on `self.pg_collection` and implement
    `encode`; modules under `projector` are the part that `model.freeze` calls by that name.
    """

    def __init__(self, shape: TowerShape, groups: Groups) -> None:
        replicated = groups.layout.replicated_tower
        unsharded = {"tensor_model_parallel_size": 1, "sequence_parallel": False} if replicated else {}
        super().__init__(stack_config(shape, groups.layout, **unsharded))
        self.shape, self.groups = shape, groups
        self.smallest_grid = (shape.merge, shape.merge)  #: of a frame that `encode` takes
        self.pg_collection = copy.copy(groups.megatron)
        self.pg_collection.cp = groups.alone
        self.pg_collection.tp = self.tp_group = groups.alone if replicated else groups.megatron.tp

    @abstractmethod
    def encode(self, media: list[Frames]) -> Tensor:
        """[tokens, out_hidden] for all the frames, in order.

        It may be several times as wide. The decoder's first layers then each add a further part to their output.
        """

    def by_square(self, table: Tensor, side: int) -> Tensor:
        """[side * side, hidden], row by row -> in the order in which patches arrive"""
        merge = self.shape.merge
        return table.view(side // merge, merge, side // merge, merge, -1).transpose(1, 2).flatten(0, 3)

    def padding(self, rows: int) -> list[int]:
        """The segment, if any, that `transform` appends to this many rows so that they divide over the ranks."""
        padding = -rows % self.tp_group.size() if self.config.sequence_parallel else 0
        return [padding] if padding else []

    def transform(self, hidden: Tensor, plan: AttentionPlan, taps: Collection[int] = ()) -> list[Tensor]:
        """[rows, hidden] through `self.blocks`: their output, then those of the layers in `taps`, lowest first.

        `plan` must cover the `padding` too.
        """
        rows, split, hidden = len(hidden), self.config.sequence_parallel, hidden[:, None]
        if split:
            padded = F.pad(hidden, (0, 0, 0, 0, 0, sum(self.padding(rows))))
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(padded, self.tp_group)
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
        owners = deal([self.shape.frame_flops(*grid) for grid in grids], sharers * layout.context)
        mine = iter(owner == me for owner in owners)
        features = self._encode_any([frames.select([next(mine) for _ in frames.grids]) for frames in media])
        tokens = torch.tensor([height * width // self.shape.merge**2 for height, width in grids])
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
            return self.encode(media)
        # No rows, but a graph through every weight: this rank must join the others' collectives in the backward pass.
        (height, width), values = self.smallest_grid, self.shape.channels * self.shape.patch**2
        blank = torch.zeros(height * width, values, dtype=torch.uint8, device=self.groups.device)
        return self.encode([Frames(blank, [self.smallest_grid])])[:0]


def deal(costs: list[float], hands: int) -> list[int]:
    """Each item's owner: the dearest first, each to the hand with the least so far."""
    loads, owners = [0.0] * hands, [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        owners[item] = loads.index(min(loads))
        loads[owners[item]] += costs[item]
    return owners
