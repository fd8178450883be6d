"""From the one rank of a replica that reads data to all of its ranks, with the next step already on its way."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.data.loader import Step, StepLoader
from megatron_patch.models.common.attention import to_device
from megatron_patch.runtime.groups import Groups, on_first_rank
from megatron_patch.tasks.base import MicroBatch, Task


class Feeder:
    """While a step runs, a thread takes the next from the loader, pins it and copies it to the GPU."""

    def __init__(self, loader: StepLoader[Any], task: Task, device: torch.device) -> None:
        self._loader, self._task, self._device = loader, task, device
        self.positions = loader.state_dict()  #: as of the last step handed out
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="feeder")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._next: Future[tuple[Step[MicroBatch], dict[int, bytes]]] | None = None

    def next_step(self, last: bool) -> Step[MicroBatch]:
        step, self.positions = (self._next or self._thread.submit(self._prepare)).result()
        self._next = None if last else self._thread.submit(self._prepare)
        if self._stream:
            for tensor in (tensor for each in step.batches for tensor in each.pixels.values()):
                tensor.record_stream(torch.cuda.current_stream())  # or its memory could be reused while it is read
        return step

    def close(self) -> None:
        self._thread.shutdown()
        self._loader.close()

    def _prepare(self) -> tuple[Step[MicroBatch], dict[int, bytes]]:
        step = self._loader.next_step()
        if self._stream:
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(self._stream)  # for this thread alone
        micro_batches = prepare(self._task, step.batches, self._device)
        if self._stream:
            self._stream.synchronize()
        return replace(step, batches=micro_batches), self._loader.state_dict()


def prepare(task: Task, batches: Iterable[Any], device: torch.device) -> list[MicroBatch]:
    return [
        replace(each, pixels={name: to_device(tensor, device) for name, tensor in each.pixels.items()})
        for each in map(task.micro_batch, batches)
    ]


def share(own: list[MicroBatch], groups: Groups) -> list[MicroBatch]:
    """The reading rank's micro-batches, on every rank of its replica."""
    outlines = on_first_rank(
        groups.replica,
        lambda: [replace(each, pixels={name: p.to("meta") for name, p in each.pixels.items()}) for each in own],
    )
    if groups.megatron.pp.rank() > 0:
        return [replace(outline, pixels={}) for outline in outlines]
    if not groups.reads_data:
        own = [
            replace(each, pixels={name: torch.empty_like(p, device=groups.device) for name, p in each.pixels.items()})
            for each in outlines
        ]
    if groups.megatron.tp_cp.size() > 1:
        for tensor in (tensor for each in own for tensor in each.pixels.values()):
            dist.broadcast(tensor, group=groups.megatron.tp_cp, group_src=0)
    return own
