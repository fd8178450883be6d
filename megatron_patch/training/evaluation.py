"""The loss on the validation sets, with each sample counted once in any layout."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.data.loader import BatchLoader
from megatron_patch.data.skips import check_skipped
from megatron_patch.errors import UserError
from megatron_patch.runtime.groups import from_all_ranks, on_first_rank
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import prepare, share
from megatron_patch.training.measuring import add_counts, add_ratios

ROUNDS_IN_FLIGHT = 4  #: micro-batches per pipeline stage that are run in one go


class ValidationDataError(UserError):
    """Every rank raises it at the same point, so that the run can still save."""


def evaluate(engine: Engine, sets: Mapping[str, BatchLoader[Any]], max_skipped: float) -> dict[str, Any]:
    """The metrics of an evaluation line; empty without a validation split. `sets` matter only on reading ranks."""
    groups = engine.groups
    names = on_first_rank(groups.replica, lambda: list(sets))
    if not names:
        return {}
    totals = torch.zeros(len(names), 5, dtype=torch.float64, device=groups.device)  # as in `_summary`
    ratios: dict[str, list[dict]] = {name: [] for name in names}
    failures: list[str] = []
    with engine.evaluating():
        for name, total in zip(names, totals, strict=True):
            batches = _until_failure(sets.get(name, ()), failures)
            at_once = ROUNDS_IN_FLIGHT * groups.layout.pipeline
            while True:
                some = share(prepare(engine.task, itertools.islice(batches, at_once), groups.device), groups)
                if not engine.most_micro_batches(len(some)):
                    break
                total[0] += engine.forward(some)
                ratios[name].append(engine.ratios)
                if groups.reads_data:
                    total[1] += sum(each.labelled for each in some)
                    total[2] += sum(each.samples for each in some)
            if loader := sets.get(name):
                total[3:] = total.new_tensor([loader.skipped.total(), loader.samples])
    dist.all_reduce(totals)
    skipped = add_counts(sum((loader.skipped for loader in sets.values()), Counter()), groups)
    try:
        check_skipped(skipped, int(totals[:, 4].sum()), max_skipped, "validation")
    except UserError as error:
        failures.append(str(error))
    if failure := next(itertools.chain(*from_all_ranks(groups.everyone, failures)), None):
        raise ValidationDataError(failure)
    datasets = {name: _summary(engine, total, ratios[name]) for name, total in zip(names, totals, strict=True)}
    return {**_summary(engine, totals.sum(dim=0), itertools.chain(*ratios.values())), "datasets": datasets}


def _until_failure(batches: Iterable[Any], failures: list[str]) -> Iterator[Any]:
    try:
        yield from batches
    except UserError as error:
        failures.append(str(error))


def _summary(engine: Engine, totals: torch.Tensor, own_ratios: Iterable[dict]) -> dict[str, Any]:
    loss, labels, samples, skipped, _read = totals.tolist()
    ratios = add_ratios(own_ratios, engine.groups)
    terms = sum(ratios.get(f"loss_{name}") or 0.0 for name in engine.task.terms)
    return {
        "eval_loss": loss / labels + terms if labels and math.isfinite(loss) else None,
        "eval_labelled_tokens": int(labels),
        "eval_samples": int(samples),
        "eval_skipped": int(skipped),
        **{f"eval_{name}": value for name, value in ratios.items()},
    }
