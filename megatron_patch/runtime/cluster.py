"""What a rank needs among many nodes: Slurm's variables, enough open files, and to know that all others can start."""

import os
import re
import resource
import socket

import torch.distributed as dist

from megatron_patch.errors import UserError

_SOCKETS_PER_RANK = 3  # one for each gloo group of all ranks: long waits, saving, and the loaders' exchange
_MOST_OPEN_FILES = 2**20  # the kernel's own limit by default


def adopt_slurm_environment() -> None:
    """Gives the tasks of `srun` the variables that torchrun would. A batch script itself has no step."""
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"])
    if "MASTER_ADDR" not in env:
        if "SLURM_STEP_NODELIST" not in env:
            raise UserError("Slurm did not pass on the list of nodes. Set MASTER_ADDR to the first one's name.")
        # The first of a list such as gpu[007-009,012],big1. A container has no scontrol to ask.
        env["MASTER_ADDR"] = re.sub(r"\[(\w+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))


def allow_open_files(ranks: int) -> None:
    """A gloo group holds a socket for each member, and aborts at the limit. The soft one is often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    if most < _SOCKETS_PER_RANK * ranks:
        raise UserError(
            f"{ranks} ranks need over {_SOCKETS_PER_RANK * ranks:,} open files each, and {socket.gethostname()} allows "
            f"{hard:,}. Have its hard limit raised (ulimit -Hn), or give the container --ulimit nofile=65536."
        )
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def agree_to_start(store: dist.Store, ranks: int, device: str | UserError) -> None:
    """Each rank brings its device, or why it cannot start. Unless all have the same device, all raise.

    It needs no process group: one of gloo and one of NCCL would wait for each other until the timeout.
    """
    if isinstance(device, UserError):
        store.set("refusal", str(device))
    else:
        store.set(device, socket.gethostname())
    if store.add("arrived", 1) == ranks:
        store.set("everyone", "")
    store.wait(["everyone"])
    if store.check(["refusal"]):
        raise UserError(store.get("refusal").decode())
    if store.check(["cpu", "cuda"]):
        raise UserError(
            f"A rank on {store.get('cuda').decode()} would use a GPU, and one on {store.get('cpu').decode()} the CPU. "
            "Set runtime.device=cuda to hear why that one has no GPU, or runtime.device=cpu to use none."
        )
