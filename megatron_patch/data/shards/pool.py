"""Makes samples on every core, in input order and with bounded memory."""

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from megatron_patch.data.shards.samples import Outcome, Task

_BATCH_SECONDS = 0.1  # a text row takes microseconds and a video seconds, so batches are sized by time
_BATCH_ROWS = 512
_BATCH_BYTES = 2 * 2**20
_PENDING_BYTES = 128 * 2**20

_make: Callable[[Task], Outcome]  # set in each worker


class WorkerDied(Exception):
    def __init__(self, first_unfinished: Task) -> None:
        self.first_unfinished = first_unfinished


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_order(
    make: Callable[[Task], Outcome], tasks: Iterator[Task], workers: int
) -> Generator[tuple[Task, Outcome], None, None]:
    if workers == 0 or multiprocessing.current_process().daemon:  # a daemon may not have children
        yield from ((task, make(task)) for task in tasks)
        return
    # Forked, because a spawned worker would import the caller's script again, and torch with it.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (make,))
    pending: deque[tuple[list[Task], int, Future[tuple[list[Outcome], float]]]] = deque()
    batch: list[Task] = []
    rows_per_batch, pending_bytes = 1, 0
    try:
        while True:
            while len(pending) < 4 * workers and pending_bytes < _PENDING_BYTES:
                batch, size = _next_batch(tasks, rows_per_batch)
                if not batch:
                    break
                pending.append((batch, size, pool.submit(_run_batch, batch)))
                pending_bytes += size
            if not pending:
                return
            outcomes, seconds = pending[0][2].result()
            batch, size, _ = pending.popleft()
            pending_bytes -= size
            fitting = int(len(batch) * _BATCH_SECONDS / max(seconds, 1e-6))
            rows_per_batch = max(1, min(fitting, 2 * len(batch), _BATCH_ROWS))
            yield from zip(batch, outcomes, strict=True)
    except (BrokenProcessPool, MemoryError):
        if not (pending or batch):
            raise
        raise WorkerDied((pending[0][0] if pending else batch)[0]) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _next_batch(tasks: Iterator[Task], rows: int) -> tuple[list[Task], int]:
    batch, size = [], 0
    for task in tasks:
        batch.append(task)
        size += task.row.size
        if len(batch) == rows or size >= _BATCH_BYTES:
            break
    return batch, size


def _start_worker(make: Callable[[Task], Outcome]) -> None:
    global _make
    _make = make
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent deals with it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _run_batch(batch: list[Task]) -> tuple[list[Outcome], float]:
    start = time.perf_counter()
    return [_make(task) for task in batch], time.perf_counter() - start
