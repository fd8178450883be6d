"""Choosing between CPU and CUDA, before anything has touched a GPU."""

import os
import sys

from megatron_patch.errors import UserError


def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()  # asks NVML, and so leaves the process safe to fork


def launcher_ranks() -> int | None:
    """How many ranks torchrun or Slurm has started, if this process is one of them."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 else None


def select_device(requested: str) -> str:
    """Resolves "auto". Call it before importing Megatron, which picks its kernels on import."""
    if requested == "cuda" and not gpu_count():
        raise UserError("runtime.device=cuda, but PyTorch sees no GPU. Use runtime.device=cpu, or check the driver.")
    # Megatron overlaps tensor-parallel collectives with compute by the order of their launches, and warns without this.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    if requested != "cpu" and gpu_count():
        return "cuda"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for gpu_only in ("transformer_engine", "apex", "amp_C"):
        sys.modules.setdefault(gpu_only, None)  # type: ignore[arg-type]  # importing it now raises ImportError
    return "cpu"
