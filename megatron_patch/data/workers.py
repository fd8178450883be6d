"""Runs the methods of one object in forked processes.

Unlike the workers of a torch DataLoader, these take any job in any order, need no shared memory, and ignore the signals
that ask a run to save and stop.
"""

import contextlib
import os
import pickle
import queue
import signal
import socket
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

import torch

from megatron_patch.errors import UserError

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}


class Workers:
    """With a count of 0, a job runs in this process when its result is asked for."""

    def __init__(self, target: object, count: int) -> None:
        self.count = count
        self._target = target
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(max(count, 1), thread_name_prefix="loader")
        processes: list[_Process] = []
        self.close = weakref.finalize(self, _stop, os.getpid(), processes, self._threads)
        for _ in range(count):
            processes.append(_Process(target))
            self._idle.put(processes[-1])

    def submit(self, method: str, *arguments: object) -> Callable[[], Any]:
        """Starts `target.method(*arguments)`. Call the result once, to wait for its value."""
        if self.count == 0:
            return partial(getattr(self._target, method), *arguments)
        return self._threads.submit(_call_idle, self._idle, method, arguments).result


def run_ahead[T](items: Iterable[T], depth: int) -> Generator[T]:
    """Yields `items`, while a thread draws up to `depth` more. An error arrives in its turn."""
    if depth == 0:
        yield from items
        return
    iterator: Iterator[Any] = iter(items)
    end: Any = object()
    thread = ThreadPoolExecutor(1, thread_name_prefix="loader-plan")
    try:
        ahead = deque(thread.submit(next, iterator, end) for _ in range(depth))
        while (item := ahead.popleft().result()) is not end:
            ahead.append(thread.submit(next, iterator, end))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


class _Process:
    def __init__(self, target: object) -> None:
        self.socket, theirs = socket.socketpair()
        parent = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until the child has set them to be ignored
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self.socket.close()
                _serve(target, theirs, parent)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()

    def call(self, method: str, arguments: tuple[object, ...]) -> Any:
        try:
            _send(self.socket, (method, arguments))
            result, error = _receive(self.socket)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise UserError(
                f"Loader worker {self.pid} died, most likely for lack of memory or in a media decoder. "
                "Lower data.workers, or set data.workers=0 to see the failure itself."
            ) from None
        if error is not None:
            raise error
        return result


def _call_idle(idle: queue.SimpleQueue[_Process], method: str, arguments: tuple[object, ...]) -> Any:
    process = idle.get()
    try:
        return process.call(method, arguments)
    finally:
        idle.put(process)


def _stop(owner: int, processes: list[_Process], threads: ThreadPoolExecutor) -> None:
    if os.getpid() != owner:  # a forked copy
        return
    threads.shutdown(wait=False, cancel_futures=True)
    for process in processes:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(process.pid, signal.SIGKILL)
            os.waitpid(process.pid, 0)
        process.socket.close()


def _serve(target: object, connection: socket.socket, parent: int) -> NoReturn:
    try:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(1)
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        while True:
            method, arguments = _receive(connection)
            reply: tuple[object, Exception | None]
            try:
                reply = getattr(target, method)(*arguments), None
            except UserError as error:
                reply = None, UserError(str(error))
            except Exception:
                reply = None, RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}")
            _send(connection, reply)
    finally:
        os._exit(0)  # never return into the parent's code or run its exit handlers


def _exit_with(parent: int) -> None:
    # The socket alone does not tell: a long job never looks at it, and later forks hold its other end open.
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # An array's memory goes to the socket as it is; a tensor's would be copied twice more.
        return (torch.from_numpy, (value.numpy(),)) if isinstance(value, torch.Tensor) else NotImplemented


def _send(connection: socket.socket, message: object) -> None:
    with connection.makefile("wb") as file:
        _Pickler(file, protocol=5).dump(message)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as file:  # requests and replies alternate, so the buffer never holds a second one
        return pickle.load(file)
