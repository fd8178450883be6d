"""The processes that share a dataset's rows: one alone, or all ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from megatron_patch.runtime.groups import from_all_ranks, on_first_rank


@dataclass(frozen=True)
class Team:
    group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    @property
    def size(self) -> int:
        return self.group.size() if self.group else 1

    def gather[T](self, own: T) -> list[T]:
        return from_all_ranks(self.group, own) if self.group else [own]

    def on_first[T](self, work: Callable[[], T]) -> T:
        return on_first_rank(self.group, work) if self.group else work()
