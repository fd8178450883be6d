"""Starting local ranks or joining a launcher's, so that one failure stops all and is the error shown."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from megatron_patch.errors import UserError, storage_error
from megatron_patch.files import keep_scratch_in
from megatron_patch.registry import NAMED_PLUGINS, load_plugins
from megatron_patch.runtime.cluster import adopt_slurm_environment, agree_to_start, allow_open_files
from megatron_patch.runtime.gpus import bind_near_gpu
from megatron_patch.runtime.process import (
    STOP_SIGNALS,
    exit_on,
    gpu_count,
    launcher_ranks,
    local_rank,
    silence_expected_warnings,
)

PR_SET_PDEATHSIG = 1
OMP_PAUSE_SOFT = 1


class RankError(UserError):
    """A rank crashed. The message holds its traceback."""


@dataclass(frozen=True)
class Launch:
    device: str
    ranks: int
    external: bool  #: torchrun or Slurm started the ranks, and this process is one of them
    timeout_minutes: int = 30


def plan_launch(device: str, nproc: int | None, fewest_ranks: int, timeout_minutes: int = 30) -> Launch:
    """Without `nproc`, uses every GPU that the layout can fill, or on a CPU as many ranks as the layout needs."""
    adopt_slurm_environment()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
        if nproc in (None, ranks):
            return Launch(device, ranks, True, timeout_minutes)
        if ranks > 1:
            raise UserError(f"--nproc {nproc} contradicts the {ranks} ranks that the launcher started. Leave it out.")
    gpus = gpu_count() if device == "cuda" else 0
    ranks = nproc or max(fewest_ranks, gpus - gpus % fewest_ranks)
    if device == "cuda" and ranks > gpus:
        raise UserError(f"{ranks} ranks need a GPU each, but there are {gpus}. To rehearse, set runtime.device=cpu.")
    return Launch(device, ranks, False, timeout_minutes)


def run_ranks[T](launch: Launch, job: Callable[[], T]) -> T:
    """Runs `job` on every rank, with the default process group set up. Returns this rank's result, or rank 0's."""
    return _join(launch, job) if launch.external else _start(launch, job)


def refuse(error: UserError, timeout_minutes: int) -> NoReturn:
    """For a fault of this node alone. Under a launcher, the other nodes' ranks would otherwise wait for this one."""
    if (ranks := launcher_ranks() or 1) > 1:
        adopt_slurm_environment()
        with _joined(timeout_minutes) as (store, _):
            agree_to_start(store, ranks, error)
    raise error


@contextlib.contextmanager
def last_work(everyone: dist.ProcessGroup) -> Iterator[None]:
    """For long work of rank 0 alone, after which no rank needs another. Local ranks leave, and so free their GPUs.

    A launcher's ranks wait: it holds their GPUs anyway, and torchrun fails once the node with its store has left.
    """
    if launcher_ranks() == everyone.size() > 1:
        yield
        everyone.barrier().wait()
    else:
        everyone.barrier().wait()
        dist.destroy_process_group()
        yield


def _own_gpu(place: int) -> int:
    gpus = gpu_count()
    if 1 < gpus <= place:
        raise UserError(f"{socket.gethostname()} has {gpus} GPUs, and more ranks than that. Start one for each GPU.")
    return place if gpus > 1 else 0  # Slurm may show each task only its own GPU


def _init_process_group(launch: Launch, store: dist.Store, rank: int, gpu: int | None) -> None:
    if gpu is not None:
        torch.cuda.set_device(gpu)
        bind_near_gpu(gpu)
    else:
        _let_threads_finish()
    backend = "nccl" if launch.device == "cuda" else "gloo"
    timeout = timedelta(minutes=launch.timeout_minutes)
    dist.init_process_group(backend, store=store, rank=rank, world_size=launch.ranks, timeout=timeout)


def _let_threads_finish() -> None:
    """No thread that this one starts takes a core from another on waking up.

    Gloo's network thread would take it from a thread that holds a socket's lock, and then spin for that lock.
    """
    with contextlib.suppress(OSError):  # a sandbox may refuse
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _describe(error: BaseException, rank: int) -> UserError:
    if isinstance(error, UserError):
        return UserError(str(error))
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return storage_error(error)
    if isinstance(error, RuntimeError) and "Timed out waiting" in str(error):  # gloo has no type for it
        return UserError(
            f"Rank {rank} waited too long for another rank, which has stalled or lost its node. Run the command again "
            "to resume. If a step can take that long, raise runtime.timeout_minutes."
        )
    return RankError(f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}")


def _join[T](launch: Launch, job: Callable[[], T]) -> T:
    if "TORCHELASTIC_RUN_ID" in os.environ:  # SIGUSR1 kills torchrun, which would leave its ranks running
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
    try:
        allow_open_files(launch.ranks)
        gpu = _own_gpu(local_rank()) if launch.device == "cuda" else None
    except UserError as error:
        refuse(error, launch.timeout_minutes)
    with _joined(launch.timeout_minutes) as (store, rank):
        agree_to_start(store, launch.ranks, launch.device)
        _init_process_group(launch, store, rank, gpu)
        result = job()
        if dist.is_initialized():
            dist.barrier()
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


@contextlib.contextmanager
def _joined(timeout_minutes: int) -> Iterator[tuple[dist.Store, int]]:
    """The launcher's store, and this rank. A failure inside ends the process."""
    store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(minutes=timeout_minutes)))
    # torchrun's store outlives a restart of its ranks.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    try:
        yield store, rank
    except Exception as error:
        # Only the first failure is printed: the later ones are the same, or ranks that lost their peer.
        with contextlib.suppress(dist.DistError):
            if store.add("failures", 1) == 1:
                print(f"error: {_describe(error, rank)}", file=sys.stderr, flush=True)
            else:
                time.sleep(1)  # the launcher stops everyone at the first exit
        sys.stdout.flush()
        os._exit(1)  # an orderly exit would wait for collectives that will never end


class _Quietly:
    """Comes before the job among a spawned rank's arguments, since unpickling the job imports Megatron."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return silence_expected_warnings, ()


def _start[T](launch: Launch, job: Callable[[], T]) -> T:
    allow_open_files(launch.ranks)
    # Forking saves each rank its imports, but is not safe with CUDA.
    context: Any = multiprocessing.get_context("fork" if launch.device == "cpu" else "spawn")
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []

    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C does not wait for the save
        for process in processes:
            if process.pid and process.is_alive():
                os.kill(process.pid, number)

    with contextlib.ExitStack() as cleanup:
        scratch = cleanup.enter_context(TemporaryDirectory(prefix="megatron-patch-", ignore_cleanup_errors=True))
        gc.freeze()  # or each forked rank's collector would touch, and so copy, everything that was imported
        cleanup.callback(gc.unfreeze)
        _end_openmp_threads()
        for rank in range(launch.ranks):
            receiver, sender = context.Pipe(duplex=False)
            arguments = (_Quietly(), launch, job, rank, Path(scratch), sender, os.getpid(), NAMED_PLUGINS)
            process = context.Process(target=_run_local_rank, args=arguments)
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            sender.close()
            processes.append(process)
            pipes.append(receiver)
        for number in STOP_SIGNALS:
            cleanup.callback(signal.signal, number, signal.signal(number, forward))
        try:
            return _collect(processes, pipes)[0]
        except RankError:
            if ended_by := [number for number in received if number != signal.SIGUSR1]:
                raise SystemExit(128 + ended_by[0]) from None  # the ranks had nothing to save yet
            raise


def _end_openmp_threads() -> None:
    """A forked child would wait for ever for the threads that torch has used here, as in a notebook.

    OpenMP starts them again when they are next needed. Forking from a new thread is no way round: the child then frees
    this thread's local objects, and PyAV's wait for threads of their own.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(OMP_PAUSE_SOFT)


def _collect(processes: list[BaseProcess], pipes: list[Connection]) -> dict[int, Any]:
    """Each rank's result; raises the earliest failure."""
    results: dict[int, Any] = {}
    while len(results) < len(processes):
        running = [rank for rank in range(len(processes)) if rank not in results]
        # With a timeout, since a dead rank's loader workers hold its pipe open for a moment.
        wait([pipes[rank] for rank in running], timeout=0.5)
        failures: list[tuple[float, UserError]] = []
        for rank in running:
            if processes[rank].is_alive() and not pipes[rank].poll():
                continue
            try:
                if not pipes[rank].poll():
                    raise EOFError
                failed_at, outcome = pipes[rank].recv()
            except EOFError:
                processes[rank].join()
                failed_at, outcome = 0.0, _describe_death(rank, processes[rank].exitcode or 0)
            if failed_at is None:
                results[rank] = outcome
            else:
                failures.append((failed_at, outcome))
        if failures:
            raise min(failures, key=lambda failure: failure[0])[1]
    for process in processes:
        process.join(timeout=30)
    return results


def _describe_death(rank: int, exit_code: int) -> UserError:
    if exit_code >= 0:
        return RankError(f"Rank {rank} exited with status {exit_code}.")
    hint = " The system does that when memory runs out." if exit_code == -signal.SIGKILL else ""
    return RankError(f"Rank {rank} was killed by {signal.Signals(-exit_code).name}.{hint}")


def _run_local_rank(
    _: object,
    launch: Launch,
    job: Callable[[], Any],
    rank: int,
    scratch: Path,
    pipe: Connection,
    parent: int,
    plugins: list[str],
) -> None:
    silence_expected_warnings()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # a killed launcher leaves no rank behind
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    keep_scratch_in(scratch)
    cores = max(1, len(os.sched_getaffinity(0)) // launch.ranks)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", cores)))
    try:
        load_plugins(plugins)  # a spawned rank has none yet
        gpu = _own_gpu(rank) if launch.device == "cuda" else None
        _init_process_group(launch, dist.FileStore(str(scratch / "store"), launch.ranks), rank, gpu)
        with exit_on(signal.SIGTERM, signal.SIGINT):
            result = job()
        if dist.is_initialized():
            dist.barrier()
    except BaseException as error:
        sys.stdout.flush()
        pipe.send((time.monotonic(), _describe(error, rank)))
        time.sleep(60)  # until the launcher stops all: leaving now would give the other ranks errors of their own
        os._exit(1)
    pipe.send((None, result))
    if dist.is_initialized():
        dist.destroy_process_group()
