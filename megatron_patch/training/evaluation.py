"""The loss on the validation sets, with each sample counted once in any layout."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.runtime.groups import on_first_rank
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import prepare, share

ROUNDS_IN_FLIGHT = 4  #: micro-batches per pipeline stage that are run in one go


def evaluate(engine: Engine, sets: Mapping[str, Iterable[Any]]) -> dict[str, Any]:
    """The metrics of an evaluation line; empty without a validation split. `sets` matter only on reading ranks."""
    groups = engine.groups
    names = on_first_rank(groups.replica, lambda: list(sets))
    if not names:
        return {}
    totals = torch.zeros(len(names), 3, dtype=torch.float64, device=groups.device)  # loss, labels, samples
    with engine.evaluating():
        for name, total in zip(names, totals, strict=True):
            batches = iter(sets.get(name, ()))
            at_once = ROUNDS_IN_FLIGHT * groups.layout.pipeline
            while some := share(prepare(engine.task, itertools.islice(batches, at_once), groups.device), groups):
                total[0] += engine.forward(some)
                if groups.reads_data:
                    total[1] += sum(each.labelled for each in some)
                    total[2] += sum(each.samples for each in some)
    dist.all_reduce(totals)
    datasets = {name: _summary(*total) for name, total in zip(names, totals.tolist(), strict=True)}
    return {**_summary(*totals.sum(dim=0).tolist()), "datasets": datasets}


def _summary(loss: float, labels: float, samples: float) -> dict[str, Any]:
    mean = loss / labels if labels and math.isfinite(loss) else None
    return {"eval_loss": mean, "eval_labelled_tokens": int(labels), "eval_samples": int(samples)}
