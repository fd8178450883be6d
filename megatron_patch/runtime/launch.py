"""Starting local ranks or joining a launcher's, so that one failure stops all and is the error shown."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.errors import UserError, storage_error
from megatron_patch.registry import NAMED_PLUGINS, load_plugins
from megatron_patch.runtime.process import STOP_SIGNALS, exit_on, gpu_count, silence_expected_warnings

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


def plan_launch(device: str, nproc: int | None, replica_size: int, timeout_minutes: int = 30) -> Launch:
    """Without `nproc`, uses every GPU that the layout can fill, or on a CPU as many ranks as the layout needs."""
    _adopt_slurm_environment()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        ranks = int(os.environ["WORLD_SIZE"])
        if nproc in (None, ranks):
            return Launch(device, ranks, True, timeout_minutes)
        if ranks > 1:
            raise UserError(f"--nproc {nproc} contradicts the {ranks} ranks that the launcher started. Leave it out.")
    gpus = gpu_count() if device == "cuda" else 0
    ranks = nproc or max(replica_size, gpus - gpus % replica_size)
    if device == "cuda" and ranks > gpus:
        raise UserError(f"{ranks} ranks need a GPU each, but there are {gpus}. To rehearse, set runtime.device=cpu.")
    return Launch(device, ranks, False, timeout_minutes)


def run_ranks[T](launch: Launch, job: Callable[[], T]) -> T:
    """Runs `job` on every rank, with the default process group set up. Returns this rank's result, or rank 0's."""
    return _join(launch, job) if launch.external else _start(launch, job)


def _adopt_slurm_environment() -> None:
    """Gives the tasks of `srun` the variables that torchrun would. A batch script itself has no step."""
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"])
    if "MASTER_ADDR" not in env:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
        env["MASTER_ADDR"] = hosts.split()[0]
    env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))


def _init_process_group(launch: Launch, store: dist.Store, rank: int, local_rank: int) -> None:
    if launch.device == "cuda":
        torch.cuda.set_device(local_rank if gpu_count() > 1 else 0)  # Slurm may show each task only its own GPU
    backend = "nccl" if launch.device == "cuda" else "gloo"
    timeout = timedelta(minutes=launch.timeout_minutes)
    dist.init_process_group(backend, store=store, rank=rank, world_size=launch.ranks, timeout=timeout)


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
    store, rank, _ = next(dist.rendezvous("env://", timeout=timedelta(minutes=launch.timeout_minutes)))
    # torchrun's store outlives a restart of its ranks.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    try:
        _init_process_group(launch, store, rank, int(os.environ.get("LOCAL_RANK", 0)))
        result = job()
        dist.barrier()
    except Exception as error:
        # Only the first failure is printed: the later ones are the same, or ranks that lost their peer.
        with contextlib.suppress(dist.DistError):
            if store.add("failures", 1) == 1:
                print(f"error: {_describe(error, rank)}", file=sys.stderr, flush=True)
            else:
                time.sleep(1)  # the launcher stops everyone at the first exit
        sys.stdout.flush()
        os._exit(1)  # an orderly exit would wait for collectives that will never end
    dist.destroy_process_group()
    return result


def _start[T](launch: Launch, job: Callable[[], T]) -> T:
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

    with TemporaryDirectory(prefix="megatron-patch-") as scratch, contextlib.ExitStack() as cleanup:
        gc.freeze()  # or each forked rank's collector would touch, and so copy, everything that was imported
        cleanup.callback(gc.unfreeze)
        _end_openmp_threads()
        for rank in range(launch.ranks):
            receiver, sender = context.Pipe(duplex=False)
            arguments = (launch, job, rank, Path(scratch, "store"), sender, os.getpid(), NAMED_PLUGINS)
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
    launch: Launch, job: Callable[[], Any], rank: int, store: Path, pipe: Connection, parent: int, plugins: list[str]
) -> None:
    silence_expected_warnings()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # a killed launcher leaves no rank behind
    if os.getppid() != parent:
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    cores = max(1, len(os.sched_getaffinity(0)) // launch.ranks)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", cores)))
    try:
        load_plugins(plugins)  # a spawned rank has none yet
        _init_process_group(launch, dist.FileStore(str(store), launch.ranks), rank, rank)
        with exit_on(signal.SIGTERM, signal.SIGINT):
            result = job()
        dist.barrier()
    except BaseException as error:
        sys.stdout.flush()
        pipe.send((time.monotonic(), _describe(error, rank)))
        time.sleep(60)  # until the launcher stops all: leaving now would give the other ranks errors of their own
        os._exit(1)
    pipe.send((None, result))
    dist.destroy_process_group()
