"""What one step did, added up over the ranks."""

import itertools
import math
import resource
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
    rows: int
    shrunk: int
    has_video: bool
    flops: float
    skipped: dict[str, int]
    counts: dict[str, int]  #: of what the task clipped or left out within its samples

    @property
    def loss(self) -> float | None:
        return self.summed_loss / self.labelled if self.labelled and math.isfinite(self.summed_loss) else None


def add_up(loss: torch.Tensor, step: Step[MicroBatch], groups: Groups) -> StepTotals:
    """Only reading ranks have a `step` with anything in it."""
    counts = [sum(getattr(each, name) for each in step.batches) for name in ("labelled", "tokens", "flops")]
    counts += [step.samples, step.rows, step.shrunk, sum("videos" in each.pixels for each in step.batches)]
    own = loss.new_tensor([*counts, len(step.skipped) + len(step.counts)])
    totals = torch.cat([loss[None], own])
    dist.all_reduce(totals)
    summed_loss, labelled, tokens, flops, samples, rows, shrunk, videos, any_named = totals.tolist()
    skipped, counted = (add_counts(named, groups) if any_named else {} for named in (step.skipped, step.counts))
    return StepTotals(
        summed_loss,
        int(labelled),
        int(tokens),
        int(samples),
        int(rows),
        int(shrunk),
        videos > 0,
        flops,
        skipped,
        counted,
    )


def add_counts(own: Mapping[str, int], groups: Groups) -> dict[str, int]:
    return dict(sum(from_all_ranks(groups.everyone, Counter(own)), Counter()))


def add_ratios(own: Iterable[Mapping[str, Sequence[Any]]], groups: Groups) -> dict[str, float | None]:
    """Each name's numerators over its denominators, from every rank's `Engine.ratios`."""
    pairs = [(name, float(pair[0]), float(pair[1])) for ratios in own for name, pair in ratios.items()]
    above, below = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, numerator, denominator in itertools.chain(*from_all_ranks(groups.everyone, pairs)):
        above[name] += numerator
        below[name] += denominator
    return {n: above[n] / below[n] if below[n] and math.isfinite(above[n]) else None for n in sorted(above)}


def highest(values: list[float], groups: Groups) -> list[float]:
    return _reduced(values, groups, dist.ReduceOp.MAX)


def add_sums(values: list[float], groups: Groups) -> list[float]:
    return _reduced(values, groups, dist.ReduceOp.SUM)


def _reduced(values: list[float], groups: Groups, operation: Any) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64, device=groups.device)
    dist.all_reduce(tensor, operation)
    return tensor.tolist()


def peak_memory_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def rank_peak_flops(device: str, precision: str, given_tflops: float | None) -> float | None:
    tflops = given_tflops
    if tflops is None and (device, precision) == ("cuda", "bf16"):
        name = torch.cuda.get_device_name()
        tflops = next((peak for start, peak in PEAK_TFLOPS.items() if name.startswith(start)), None)
    return tflops and tflops * 1e12
