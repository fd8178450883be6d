"""A micro-batch as plain numbers: all that an estimate needs of it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from megatron_patch.models.common.architecture import TowerShape
from megatron_patch.tasks.base import MicroBatch


@dataclass(frozen=True, kw_only=True)
class Sizes:
    lengths: tuple[int, ...]  #: of its samples
    labelled: int
    frames: tuple[tuple[int, int], ...] = ()  #: each one's height and width in patches
    pixel_bytes: int = 0
    prefixed: int = 0  #: this and the next three as in `MicroBatch`
    kept_values: int = 0
    recomputable_values: int = 0
    head_values: int = 0

    @classmethod
    def of(cls, micro_batch: MicroBatch) -> Self:
        """Of a task that does not list its samples or frames, all count as one."""
        pixels = micro_batch.pixels.values()
        return cls(
            lengths=micro_batch.lengths or (micro_batch.tokens,),
            labelled=micro_batch.labelled,
            frames=micro_batch.frames or tuple((1, len(each)) for each in pixels if len(each)),
            pixel_bytes=sum(each.nbytes for each in pixels),
            prefixed=micro_batch.prefixed,
            kept_values=micro_batch.kept_values,
            recomputable_values=micro_batch.recomputable_values,
            head_values=micro_batch.head_values,
        )

    @classmethod
    def dearest(cls, tower: TowerShape, length: int, rows: int = 1, frame_tokens: int | None = None) -> Self:
        """Those of a chat's dearest micro-batch. `frame_tokens` is the most that one image may have."""
        frames = tuple(tower.dearest_frames(length, frame_tokens or length)) * rows
        pixel_bytes = sum(map(math.prod, frames)) * tower.channels * tower.patch**2
        return cls(lengths=(length,) * rows, labelled=rows * length, frames=frames, pixel_bytes=pixel_bytes)

    @cached_property
    def tokens(self) -> int:
        return sum(self.lengths)

    @cached_property
    def longest(self) -> int:
        return max(self.lengths)

    @cached_property
    def patches(self) -> int:
        return sum(map(math.prod, self.frames))

    @cached_property
    def largest_frame(self) -> int:
        """In patches."""
        return max(map(math.prod, self.frames), default=0)

    @property
    def extents(self) -> tuple[int, ...]:
        """A micro-batch that has no more of any of these takes no more memory."""
        of_task = self.prefixed, self.kept_values, self.recomputable_values, self.head_values
        return self.tokens, self.longest, self.labelled, self.patches, self.largest_frame, *of_task
