"""From the one rank of a replica that reads data to all of its ranks, with the next step already on its way."""

import itertools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.loader import Step
from megatron_patch.data.origins import SampleOrigin
from megatron_patch.models.common.attention import to_device
from megatron_patch.runtime.groups import Groups, from_all_ranks, on_first_rank
from megatron_patch.runtime.process import StopRequest
from megatron_patch.tasks.base import MicroBatch, Task
from megatron_patch.training.start import Start
from megatron_patch.training.state import TrainingState

POLL_SECONDS = 0.5
CLOSING_SECONDS = 5


class Feed:
    """A run's data, as every rank sees it.

    While a step runs, a thread of each reading rank takes the next from the loader, pins it and copies it to the GPU.
    """

    def __init__(self, task: Task, groups: Groups, data: Data) -> None:
        self._task, self._groups = task, groups
        place = (groups.megatron.dp.rank(), groups.layout.data)
        self._loader = loader = task.loader(data, *place) if groups.reads_data else None
        self.validation = task.validation(data, *place) if loader else {}
        self.samples_per_pass, self.validates = on_first_rank(
            groups.replica, lambda: (loader.samples_per_pass if loader else 0, bool(self.validation))
        )
        self.fingerprint = loader.fingerprint if loader else ""  #: of the training data, on reading ranks
        self.positions: dict[int, bytes] = {}  #: as of the last step handed out
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="feeder")
        self._stream = torch.cuda.Stream(groups.device) if loader and groups.device.type == "cuda" else None
        self._next: Future[tuple[Step[MicroBatch], dict[int, bytes]]] | None = None

    def position(self, start: Start) -> TrainingState:
        state = start.position(self._loader) if self._loader else start.state
        self.positions = self._loader.state_dict() if self._loader else {}
        return on_first_rank(self._groups.replica, lambda: state)

    def first_step_size(self) -> tuple[int, int]:
        """The samples and rows of the next step, which is not used up."""
        step = self._upcoming().result()[0]
        sizes = from_all_ranks(self._groups.everyone, (step.samples, step.rows))
        return sum(samples for samples, _ in sizes), sum(rows for _, rows in sizes)

    def wait(self, stop: StopRequest) -> BaseException | None:
        """Until the next step is there, or a signal. Returns what went wrong in loading it."""
        while not stop.signal_number:
            if wait([self._upcoming()], POLL_SECONDS).done:
                return self._upcoming().exception()
        return None

    def next_step(self, last: bool) -> Step[MicroBatch]:
        """Empty on a rank that does not read."""
        step, self.positions = self._upcoming().result()
        self._next = None
        if not last:
            self._upcoming()
        if self._stream:
            for tensor in (tensor for each in step.batches for tensor in each.pixels.values()):
                tensor.record_stream(torch.cuda.current_stream())  # or its memory could be reused while it is read
        return step

    def close(self) -> None:
        if self._loader and self._next and wait([self._next], CLOSING_SECONDS).not_done:
            self._loader.workers.close()  # one may have stalled
        self._thread.shutdown()
        if self._loader:
            self._loader.close()

    def _upcoming(self) -> Future[tuple[Step[MicroBatch], dict[int, bytes]]]:
        self._next = self._next or self._thread.submit(self._prepare)
        return self._next

    def _prepare(self) -> tuple[Step[MicroBatch], dict[int, bytes]]:
        if self._loader is None:
            return Step([], 0, {}), {}
        step = self._loader.next_step()
        if self._stream:
            torch.cuda.set_device(self._groups.device)
            torch.cuda.set_stream(self._stream)  # for this thread alone
        micro_batches = prepare(self._task, step.batches, self._groups.device, step.origins)
        if self._stream:
            self._stream.synchronize()
        return replace(step, batches=micro_batches), self._loader.state_dict()


def prepare(
    task: Task, batches: Iterable[Any], device: torch.device, origins: Iterable[tuple[SampleOrigin, ...]] = ()
) -> list[MicroBatch]:
    return [
        replace(each, pixels={name: to_device(tensor, device) for name, tensor in each.pixels.items()}, origins=its)
        for each, its in zip(map(task.micro_batch, batches), origins or itertools.repeat(()), strict=False)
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
