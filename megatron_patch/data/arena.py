"""Memory that a worker shares with its parent, so that the pixels of a batch are written once and never copied.

It is an anonymous mapping: it takes no room in /dev/shm, leaves nothing behind, and only pages in use cost memory.
"""

import math
import mmap
import os
import weakref
from collections import deque
from pickle import PickleBuffer
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

CAPACITY = 2**30

type Block = tuple[int, int]  #: offset and length in bytes

_of_worker: dict[int, "Arena"] = {}  # by process id, since a worker's own children must not use it


def result_bytes(*shape: int) -> "torch.Tensor":
    """An unfilled uint8 tensor for the result of the running job, which must not keep it.

    It is ordinary memory outside a worker, or when the parent still holds so many results that the arena is full.
    """
    import torch  # the workers that make shards do without it

    arena = _of_worker.get(os.getpid())
    array = arena.allocate(math.prod(shape)) if arena else None
    return torch.from_numpy(np.empty(shape, np.uint8) if array is None else array.reshape(shape))


class Arena:
    """Made before the fork. The worker fills a block and lends it; the parent returns it once nothing refers to it."""

    def __init__(self, in_use: bool) -> None:
        self._memory = mmap.mmap(-1, CAPACITY if in_use else mmap.PAGESIZE)
        self._address = self._view((0, 1)).ctypes.data
        self._lent: set[Block] = set()
        self._of_job: set[Block] = set()
        self._dropped: deque[Block] = deque()  # any of the parent's threads may append

    # In the worker

    def start_job(self, returned: list[Block]) -> None:
        _of_worker[os.getpid()] = self
        self._lent.difference_update(returned)
        self._of_job.clear()

    def allocate(self, length: int) -> np.ndarray | None:
        """Takes the lowest gap, so that the same pages are used again and again."""
        offset = 0
        for start, taken in sorted(self._lent | self._of_job):
            if offset + length <= start:
                break
            offset = start + taken + -taken % mmap.PAGESIZE
        if length == 0 or offset + length > len(self._memory):
            return None
        self._of_job.add((offset, length))
        return self._view((offset, length))

    def lend(self, buffer: PickleBuffer) -> Block | None:
        """The block that `buffer` is, if it is one."""
        content = np.frombuffer(buffer.raw(), np.uint8)
        block = (content.ctypes.data - self._address, len(content))
        if block not in self._of_job:
            return None
        self._of_job.remove(block)
        self._lent.add(block)
        return block

    # In the parent

    def borrow(self, block: Block) -> memoryview:
        view = self._view(block)
        weakref.finalize(view, self._dropped.append, block).atexit = False
        return view.data  # whatever is built on this keeps `view` alive

    def take_dropped(self) -> list[Block]:
        return [self._dropped.popleft() for _ in range(len(self._dropped))]

    def _view(self, block: Block) -> np.ndarray:
        return np.frombuffer(self._memory, np.uint8, offset=block[0], count=block[1])
