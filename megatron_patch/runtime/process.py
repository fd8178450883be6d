"""This process's device, stop signals, warnings and allocator. Importing it does not import torch."""

import ctypes
import gc
import logging
import os
import platform
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from megatron_patch.errors import UserError
from megatron_patch.runtime.gpus import driver_fault, use_expandable_segments


def gpu_count() -> int:
    """Those that PyTorch can use."""
    return _gpus_and_fault()[0]


def _gpus_and_fault() -> tuple[int, str | None]:
    import torch

    count = torch.cuda.device_count()  # asks NVML, and so leaves the process safe to fork
    fault = driver_fault() if count else None
    return 0 if fault else count, fault


def local_rank() -> int:
    """This process's place among those that a launcher has started on its node."""
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


def launcher_ranks() -> int | None:
    """How many ranks torchrun or Slurm has started, if this process is one of them."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 else None


def select_device(requested: str) -> str:
    """Resolves "auto". Call it before importing Megatron, which picks its kernels on import."""
    gpus, fault = (0, None) if requested == "cpu" else _gpus_and_fault()
    if gpus:
        use_expandable_segments()
        return "cuda"
    if requested == "cuda":
        fault = fault or "PyTorch sees no GPU. Check the driver"
        raise UserError(f"runtime.device=cuda, but on {socket.gethostname()} {fault}, or use runtime.device=cpu.")
    if fault and local_rank() == 0:
        print(f"warning: Using the CPU and not the GPUs of {socket.gethostname()}, since {fault}.", file=sys.stderr)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for gpu_only in ("transformer_engine", "apex", "amp_C"):
        sys.modules.setdefault(gpu_only, None)  # type: ignore[arg-type]  # importing it now raises ImportError
    return "cpu"


_CPU_SECONDS_UNTIL_RETRY = 0.002
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequest:
    """Notes a stop signal, for the loop to act on between steps."""

    def __init__(self, *numbers: int) -> None:
        self.signal_number = 0
        self.listen_for(*numbers)

    def listen_for(self, *numbers: int) -> None:
        for number in numbers:
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self.signal_number = number


_EXPECTED = (
    r".*(Transformer Engine|Apex|TE) .*not installed",
    r"full scope is deprecated",
    r"MimoModelConfig is experimental",
    r".*set the environment variable CUDA_DEVICE_MAX_CONNECTIONS",  # said on a CPU and on Blackwell too
    r"`torch\.(jit|distributed)\.\w+` is deprecated",
)
_ONLY_ERRORS = (
    "torch.utils.cpp_extension",  # finds no CUDA runtime on a CPU
    "megatron.core.distributed.distributed_data_parallel",  # asks for a layout, then computes the one we would pass
)


def silence_expected_warnings() -> None:
    """Megatron's remarks on its optional packages and on its own code, which users can do nothing about."""
    for message in _EXPECTED:
        warnings.filterwarnings("ignore", message)
    for name in _ONLY_ERRORS:
        # A filter, since importing torch resets its loggers' levels.
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h
_LARGEST_KEPT_BLOCK = 2**28


def keep_freed_memory(most_bytes: int = -1) -> None:
    """glibc gives large blocks back to the kernel at once, so each new tensor would fault all of its pages in anew.

    By default it keeps them all, since the next step will need as much.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, most_bytes)


@contextmanager
def exit_on(*numbers: int) -> Iterator[None]:
    """Turns these signals into an exit with 128 plus the signal, so that unfinished outputs are removed.

    A forked process inherits this until it sets its own handlers.
    """
    if threading.current_thread() is not threading.main_thread():  # only that one may set a handler
        yield
        return
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        # Python drops an exception that is raised in a finalizer or a fork's hook, so the exit is tried again.
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_UNTIL_RETRY)
        in_hook = frame is not None and frame.f_globals.get("__name__") == "logging"  # where a fork's signal lands
        cleaning = isinstance(sys.exception(), SystemExit | KeyboardInterrupt)
        if not (in_hook or cleaning):
            sys.exit(128 + received[0])

    with ExitStack() as cleanup:
        for number in (signal.SIGVTALRM, *numbers):
            cleanup.callback(signal.signal, number, signal.signal(number, stop))
        cleanup.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        try:
            yield
        except Exception:
            if received:  # compiled code may have turned the exit into an error of its own
                sys.exit(128 + received[0])
            raise
