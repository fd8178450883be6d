"""Runs the methods of one object in forked processes.

Unlike the workers of a torch DataLoader, these take any job in any order, need no room in /dev/shm, and ignore the
signals that ask a run to save and stop. Unlike the standard pools, which share one pipe for results, they do not wait
for ever when a worker is killed halfway through writing one. Sharding uses them too, so torch is not imported here.
"""

import contextlib
import io
import math
import mmap
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pickle import PickleBuffer
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from megatron_patch.data.waiting import giving_up_when
from megatron_patch.errors import UserError
from megatron_patch.runtime.process import STOP_SIGNALS, keep_freed_memory

if TYPE_CHECKING:
    import torch

_KEPT_BYTES = 2**28
_DYING_SECONDS = 10
_LONGEST_WAIT = 2e6  # seconds; `poll` counts milliseconds in 32 bits
ARENA_BYTES = 2**30

type Block = tuple[int, int]  #: offset and length in bytes

_of_worker: dict[int, "Arena"] = {}  # by process id, since a worker's own children must not use it


class WorkerDied(UserError):
    pass


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """With a count of 0, a job runs in this process when its result is asked for.

    A job that takes longer than `timeout_seconds` in its worker fails, and so do all others from then on.
    Workers whose results hold no pixels can do without an `arena`, which takes much address space.
    """

    def __init__(self, target: object, count: int, timeout_seconds: float | None = None, arena: bool = True) -> None:
        self.count = count
        self._target = target
        self._pool = _Pool(count)
        self.close = weakref.finalize(self, self._pool.stop, os.getpid())
        for _ in range(count):
            self._pool.add(_Process(target, timeout_seconds, Arena(arena)))

    def submit(self, method: str, *arguments: object) -> Callable[[], Any]:
        """Starts `target.method(*arguments)`. Call the result once, to wait for its value."""
        if self.count == 0:
            return partial(self._run_here, method, arguments)
        return self._pool.threads.submit(self._pool.call, method, arguments).result

    def _run_here(self, method: str, arguments: tuple[object, ...]) -> Any:
        with giving_up_when(lambda: not self.close.alive):  # as closing would end a worker that waits for its storage
            return getattr(self._target, method)(*arguments)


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


def keep_ahead[T](items: Iterable[T], depth: int) -> Generator[T]:
    """As `run_ahead`, but in the caller's thread, so how many items have been drawn never depends on timing."""
    ahead: deque[T] = deque()
    try:
        for item in items:
            ahead.append(item)
            if len(ahead) > depth:
                yield ahead.popleft()
    except Exception:
        yield from ahead
        raise
    yield from ahead


class _Process:
    def __init__(self, target: object, timeout_seconds: float | None, arena: "Arena") -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.settimeout(timeout_seconds and min(timeout_seconds, _LONGEST_WAIT))
        self._arena = arena
        parent = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has set them to be ignored
        try:
            self.pid = os.fork()
            if self.pid == 0:
                self.socket.close()
                _serve(target, theirs, self._arena, parent)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()

    def call(self, method: str, arguments: tuple[object, ...]) -> Any:
        _send(self.socket, (method, arguments, self._arena.take_dropped()))
        reply, blocks = _receive(self.socket)
        result, error = pickle.loads(reply, buffers=[self._arena.borrow(block) for block in blocks])
        if error is not None:
            raise error
        return result

    def kill(self) -> None:
        """Also wakes the thread that waits for it, even if the worker hangs in the kernel and cannot die yet."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def reap(self, deadline: float) -> None:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(self.pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.002)
        self.socket.close()


class _Pool:
    """A thread for each process hands it a job and waits for the result."""

    def __init__(self, count: int) -> None:
        self.threads = ThreadPoolExecutor(max(count, 1), thread_name_prefix="loader")
        self._processes: list[_Process] = []
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self._stall: str | None = None

    def add(self, process: _Process) -> None:
        self._processes.append(process)
        self._idle.put(process)

    def call(self, method: str, arguments: tuple[object, ...]) -> Any:
        process = self._idle.get()
        try:
            return process.call(method, arguments)
        except TimeoutError:
            self._stall = self._stall or (
                f"Loader worker {process.pid} did not answer for {process.socket.gettimeout():g} seconds, and was "
                "ended. Check that the data's storage responds. If a batch can take that long, raise "
                "runtime.timeout_minutes."
            )
            self._kill()
            raise UserError(self._stall) from None
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerDied(
                self._stall
                or f"Loader worker {process.pid} died, most likely for lack of memory or in a media decoder. "
                "Lower data.workers, or set data.workers=0 to see the failure itself."
            ) from None
        finally:
            self._idle.put(process)

    def stop(self, owner: int) -> None:
        if os.getpid() != owner:  # a forked copy
            return
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._kill()
        deadline = time.monotonic() + _DYING_SECONDS
        for process in self._processes:
            process.reap(deadline)

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()


def _serve(target: object, connection: socket.socket, arena: "Arena", parent: int) -> NoReturn:
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        keep_freed_memory(_KEPT_BYTES)
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        while True:
            method, arguments, returned = _receive(connection)
            arena.start_job(returned)
            reply: tuple[object, Exception | None]
            try:
                reply = getattr(target, method)(*arguments), None
            except MemoryError:
                raise  # the parent reports the worker's death
            except UserError as error:
                reply = None, UserError(str(error))
            except Exception:
                reply = None, RuntimeError(f"A loader worker failed:\n{traceback.format_exc()}")
            _send(connection, _pack(reply, arena))
    finally:
        os._exit(0)  # never return into the parent's code or run its exit handlers


def _exit_with(parent: int) -> None:
    # The socket alone does not tell: a long job never looks at it, and later forks hold its other end open.
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # An array offers its memory to the pickler as it is, and a tensor does not.
        if type(value).__name__ == "Tensor":
            return sys.modules["torch"].from_numpy, (value.numpy(),)
        return NotImplemented


def _pack(reply: object, arena: "Arena") -> tuple[bytes, list[Block]]:
    """A pickle that leaves out whatever lies in the arena, and the blocks where that lies."""
    blocks = []

    def must_copy(buffer: pickle.PickleBuffer) -> bool:
        if block := arena.lend(buffer):
            blocks.append(block)
        return block is None

    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=must_copy).dump(reply)
    return file.getvalue(), blocks


def _send(connection: socket.socket, message: object) -> None:
    with connection.makefile("wb") as file:
        _Pickler(file, protocol=5).dump(message)


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as file:  # requests and replies alternate, so the buffer never holds a second one
        return pickle.load(file)


def result_bytes(*shape: int) -> "torch.Tensor":
    """An unfilled uint8 tensor for the result of the running job, which must not keep it.

    It is ordinary memory outside a worker, or when the parent still holds so many results that the arena is full.
    """
    import torch  # the workers that make shards do without it

    arena = _of_worker.get(os.getpid())
    array = arena.allocate(math.prod(shape)) if arena else None
    return torch.from_numpy(np.empty(shape, np.uint8) if array is None else array.reshape(shape))


class Arena:
    """Memory that a worker shares with its parent, so that the pixels of a batch are written once and never copied.

    It is an anonymous mapping, made before the fork: it takes no room in /dev/shm, and only pages in use cost memory.
    The worker fills a block and lends it; the parent returns it once nothing refers to it.
    """

    def __init__(self, in_use: bool) -> None:
        self._memory = mmap.mmap(-1, ARENA_BYTES if in_use else mmap.PAGESIZE)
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
