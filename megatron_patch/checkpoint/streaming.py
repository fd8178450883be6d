"""What makes large files quick to write and to check: small pieces, a few threads, and a disk that starts early."""

import contextvars
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple

import torch

from megatron_patch.checkpoint.mapping import Shape

#: A piece stays in the processor's cache, and the allocator reuses its memory. Fresh pages cost more than a copy.
PIECE_VALUES = 1 << 22
_MOST_THREADS = 8


class Piece(NamedTuple):
    offset: Shape
    shape: Shape


def pieces(shape: Shape) -> list[Piece]:
    """Runs of whole rows that make up a vector or a matrix."""
    rows, *width = shape
    step = max(1, PIECE_VALUES // math.prod(width))
    return [Piece((row, *[0] * len(width)), (min(step, rows - row), *width)) for row in range(0, rows, step)]


def in_threads[T, R](work: Callable[[T], R], jobs: Iterable[T]) -> list[R]:
    """The results in order. After a failure or a signal, only the jobs that have begun are finished."""
    jobs, own_threads = list(jobs), torch.get_num_threads()
    if len(jobs) < 2:
        return [work(job) for job in jobs]
    count = min(len(os.sched_getaffinity(0)) + 1, _MOST_THREADS)  # one may be waiting for the disk
    context = contextvars.copy_context()  # torch keeps its settings there
    threads = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        return list(threads.map(lambda job: context.copy().run(work, job), jobs))
    finally:
        threads.shutdown(cancel_futures=True)
        torch.set_num_threads(own_threads)  # or later threads would inherit the one


def start_write_back(file: BinaryIO) -> None:
    """Sends what is written to the disk without waiting, and frees the cached pages that have arrived for reuse."""
    file.flush()
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous tensor on the host, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy().data
