"""What one step did, added up over the ranks."""

import math
import resource
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.data.loader import Step
from megatron_patch.runtime.groups import Groups, from_all_ranks
from megatron_patch.tasks.base import MicroBatch

#: Dense bf16 TFLOP/s by the start of the device's name, the more specific first. `runtime.peak_tflops` gives others.
PEAK_TFLOPS = {
    "NVIDIA H100 PCIe": 756.0,
    "NVIDIA H100 NVL": 835.0,
    "NVIDIA H200 NVL": 835.0,
    "NVIDIA H100": 989.0,
    "NVIDIA H200": 989.0,
    "NVIDIA A100": 312.0,
    "NVIDIA B200": 2250.0,
}


@dataclass(frozen=True)
class StepTotals:
    summed_loss: float
    labelled: int
    tokens: int
    samples: int
    shrunk: int
    flops: float
    skipped: dict[str, int]

    @property
    def loss(self) -> float | None:
        return self.summed_loss / self.labelled if self.labelled and math.isfinite(self.summed_loss) else None


def add_up(loss: torch.Tensor, step: Step[Any], micro_batches: list[MicroBatch], groups: Groups) -> StepTotals:
    """Only reading ranks have a `step` with anything in it."""
    counted = micro_batches if groups.reads_data else []
    counts = [sum(getattr(each, name) for each in counted) for name in ("labelled", "tokens", "flops")]
    own = loss.new_tensor([*counts, step.samples, step.shrunk, len(step.skipped)])
    totals = torch.cat([loss[None], own])
    dist.all_reduce(totals)
    summed_loss, labelled, tokens, flops, samples, shrunk, any_skipped = totals.tolist()
    skipped = sum(from_all_ranks(dist.group.WORLD, Counter(step.skipped)), Counter()) if any_skipped else {}
    return StepTotals(summed_loss, int(labelled), int(tokens), int(samples), int(shrunk), flops, dict(skipped))


def highest(values: list[float], groups: Groups) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=groups.device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def peak_memory_bytes(groups: Groups) -> int:
    if groups.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def peak_flops(groups: Groups, tflops_per_rank: float | None) -> float | None:
    """Of all ranks together; None where it is not known."""
    if tflops_per_rank is None and groups.device.type == "cuda" and groups.layout.precision == "bf16":
        name = torch.cuda.get_device_name()
        tflops_per_rank = next((peak for start, peak in PEAK_TFLOPS.items() if name.startswith(start)), None)
    return tflops_per_rank and tflops_per_rank * 1e12 * groups.layout.ranks
