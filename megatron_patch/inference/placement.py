"""Where a model runs, and in which type."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron_patch.errors import UserError
from megatron_patch.runtime.process import gpu_count, select_device


def placement(device: str = "auto", dtype: str | None = None) -> tuple[torch.dtype, torch.device]:
    """By default bfloat16 on a GPU and float32 on a CPU. Call it before Megatron is imported."""
    if device == "cuda" and not gpu_count():
        raise UserError("--device cuda, but PyTorch sees no GPU. Use --device cpu, or check the driver.")
    kind = select_device(device)
    return getattr(torch, dtype or ("bfloat16" if kind == "cuda" else "float32")), torch.device(kind)


@contextmanager
def enough_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(f"The GPU ran out of memory. {remedy}") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise UserError(f"This machine ran out of memory. {remedy}") from None
