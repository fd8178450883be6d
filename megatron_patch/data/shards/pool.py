"""Makes samples on every core, in input order and with bounded memory.

Each worker has a pipe of its own, which closes if it dies. The standard process pools share one pipe for results,
and wait for ever when a worker is killed halfway through writing to it.
"""

import multiprocessing
import os
import queue
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

from megatron_patch.data.shards.samples import Outcome, Task

_BATCH_SECONDS = 0.2  # a text row takes microseconds and a video seconds, so batches are sized by time
_BATCH_ROWS = 512
_BATCH_BYTES = 2 * 2**20
_PENDING_BYTES = 128 * 2**20

Make = Callable[[Task], Outcome]
Result = tuple[list[Outcome], float]  #: of one batch, with the seconds that it took


class WorkerDied(Exception):
    def __init__(self, batch: list[Task]) -> None:
        self.batch = batch


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_in_order(make: Make, tasks: Iterator[Task], workers: int) -> Generator[tuple[Task, Outcome], None, None]:
    if workers == 0 or multiprocessing.current_process().daemon:  # a daemon may not have children
        yield from ((task, make(task)) for task in tasks)
        return
    with ExitStack() as stack:
        submit = _start_workers(make, workers, stack)
        pending: deque[tuple[list[Task], int, Future[Result]]] = deque()
        rows_per_batch, pending_bytes = 1, 0
        while True:
            while len(pending) < 4 * workers and pending_bytes < _PENDING_BYTES:
                batch, size = _next_batch(tasks, rows_per_batch)
                if not batch:
                    break
                pending.append((batch, size, submit(batch)))
                pending_bytes += size
            if not pending:
                return
            batch, size, future = pending.popleft()
            outcomes, seconds = future.result()
            pending_bytes -= size
            fitting = int(len(batch) * _BATCH_SECONDS / max(seconds, 1e-6))
            rows_per_batch = max(1, min(fitting, 2 * len(batch), _BATCH_ROWS))
            yield from zip(batch, outcomes, strict=True)


def _next_batch(tasks: Iterator[Task], rows: int) -> tuple[list[Task], int]:
    batch, size = [], 0
    for task in tasks:
        batch.append(task)
        size += task.row.size
        if len(batch) == rows or size >= _BATCH_BYTES:
            break
    return batch, size


def _start_workers(make: Make, count: int, stack: ExitStack) -> Callable[[list[Task]], Future[Result]]:
    """Returns a function that hands a batch to the next idle worker. Closing `stack` ends the workers at once."""
    # Forked, because a spawned worker would import the caller's script again, and torch with it.
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    open_pipes = stack.enter_context(ExitStack())  # closed last, when no thread is using them
    threads = ThreadPoolExecutor(count)
    stack.callback(threads.shutdown, cancel_futures=True)
    idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
    for _ in range(count):
        ours, theirs = context.Pipe()
        pipes.append(open_pipes.enter_context(ours))
        with theirs:
            worker = context.Process(target=_serve, args=(make, theirs, pipes), daemon=True)
            worker.start()
        stack.callback(worker.join)
        stack.callback(worker.kill)
        idle.put(ours)

    def exchange(batch: list[Task]) -> Result:
        pipe = idle.get()
        try:
            pipe.send(batch)
            return pipe.recv()
        except (EOFError, OSError):
            raise WorkerDied(batch) from None
        finally:
            idle.put(pipe)

    return lambda batch: threads.submit(exchange, batch)


def _serve(make: Make, pipe: Connection, parents_pipes: list[Connection]) -> None:
    for inherited in parents_pipes:  # so that each worker sees its pipe close if the parent is killed
        inherited.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent deals with it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with suppress(EOFError, ConnectionError, MemoryError):
        while True:
            batch = pipe.recv()
            start = time.perf_counter()
            pipe.send(([make(task) for task in batch], time.perf_counter() - start))
