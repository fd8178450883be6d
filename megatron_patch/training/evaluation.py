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
from megatron_patch.training.measuring import add_ratios

ROUNDS_IN_FLIGHT = 4  #: micro-batches per pipeline stage that are run in one go


def evaluate(engine: Engine, sets: Mapping[str, Iterable[Any]]) -> dict[str, Any]:
    """The metrics of an evaluation line; empty without a validation split. `sets` matter only on reading ranks."""
    groups = engine.groups
    names = on_first_rank(groups.replica, lambda: list(sets))
    if not names:
        return {}
    totals = torch.zeros(len(names), 3, dtype=torch.float64, device=groups.device)  # loss, labels, samples
    ratios: dict[str, list[dict]] = {name: [] for name in names}
    with engine.evaluating():
        for name, total in zip(names, totals, strict=True):
            batches = iter(sets.get(name, ()))
            at_once = ROUNDS_IN_FLIGHT * groups.layout.pipeline
            while some := share(prepare(engine.task, itertools.islice(batches, at_once), groups.device), groups):
                total[0] += engine.forward(some)
                ratios[name].append(engine.ratios)
                if groups.reads_data:
                    total[1] += sum(each.labelled for each in some)
                    total[2] += sum(each.samples for each in some)
    dist.all_reduce(totals)
    datasets = {name: _summary(engine, total, ratios[name]) for name, total in zip(names, totals, strict=True)}
    return {**_summary(engine, totals.sum(dim=0), itertools.chain(*ratios.values())), "datasets": datasets}


def _summary(engine: Engine, totals: torch.Tensor, own_ratios: Iterable[dict]) -> dict[str, Any]:
    loss, labels, samples = totals.tolist()
    ratios = add_ratios(own_ratios, engine.groups)
    terms = sum(ratios.get(f"loss_{name}") or 0.0 for name in engine.task.terms)
    return {
        "eval_loss": loss / labels + terms if labels and math.isfinite(loss) else None,
        "eval_labelled_tokens": int(labels),
        "eval_samples": int(samples),
        **{f"eval_{name}": value for name, value in ratios.items()},
    }
