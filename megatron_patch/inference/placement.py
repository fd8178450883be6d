"""Where a model runs, and in which type."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from megatron_patch.errors import UserError
from megatron_patch.runtime.process import gpu_count, select_device

if TYPE_CHECKING:
    from megatron_patch.models.source import ModelSource

WHOLE_MODEL = (
    "Each rank answers with a whole copy of the model. Use --device cpu, or serve an export with vLLM. "
    "`evaluate` without --metric can split a model with the parallel keys."
)


def placement(device: str = "auto", dtype: str | None = None) -> tuple[torch.dtype, torch.device]:
    """By default bfloat16 on a GPU and float32 on a CPU. Call it before Megatron is imported."""
    if device == "cuda" and not gpu_count():
        raise UserError("--device cuda, but PyTorch sees no GPU. Use --device cpu, or check the driver.")
    kind = select_device(device)
    return getattr(torch, dtype or ("bfloat16" if kind == "cuda" else "float32")), torch.device(kind)


def require_room_for(source: "ModelSource", dtype: torch.dtype, device: torch.device) -> None:
    """Before anything is spent on a model whose weights alone exceed the GPU."""
    needed = sum(math.prod(rule.shape) for rule in source.mapping.rules) * dtype.itemsize
    if device.type == "cuda" and needed > (total := torch.cuda.get_device_properties(device).total_memory):
        raise UserError(f"The weights take {needed >> 30} GiB, and the GPU has {total >> 30} GiB. {WHOLE_MODEL}")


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
