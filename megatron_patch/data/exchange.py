"""Messages between the loaders of the data-parallel ranks."""

import itertools
import pickle
from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

_opened = itertools.count()  # reading ranks open their loaders in the same order, so they agree on the number


class GlooExchange:
    """Connections of its own, so it may be used from any one thread while the step runs its collectives.

    It is not a registered process group: every rank would have to take part in making one, and only some read data.
    """

    def __init__(self, store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> None:
        self._arguments = (store, rank, ranks, timeout)

    def __call__(self, messages: Sequence[Any]) -> list[Any]:
        """Sends one message to each rank, and returns one from each."""
        parts = [pickle.dumps(message, protocol=5) for message in messages]
        sent = [len(part) for part in parts]
        single = [1] * len(parts)
        received = self._all_to_all(torch.tensor(sent), single, single).tolist()
        content = self._all_to_all(torch.frombuffer(bytearray().join(parts), dtype=torch.uint8), sent, received)
        return [pickle.loads(part.numpy().data) for part in content.split(received)]

    @cached_property
    def _gloo(self) -> Any:
        return dist.ProcessGroupGloo(*self._arguments)

    def _all_to_all(self, values: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        result = values.new_empty(sum(received))
        self._gloo.alltoall_base(result, values, received, sent).wait()
        return result


def between_loaders(rank: int, ranks: int, timeout_minutes: int) -> GlooExchange | None:
    """None outside a distributed run. It connects when it is first used."""
    if dist.group.WORLD is None:
        return None
    store = dist.PrefixStore(f"loaders/{next(_opened)}", dist.group.WORLD.get_group_store())
    return GlooExchange(store, rank, ranks, timedelta(minutes=timeout_minutes))
