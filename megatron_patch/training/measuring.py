"""What a step or an evaluation did, added up over the ranks. Each sample counts once in any layout."""

import itertools
import math
import resource
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.data.loader import BatchLoader, Step
from megatron_patch.data.skips import check_skipped
from megatron_patch.errors import UserError
from megatron_patch.planning.cards import known_card
from megatron_patch.runtime.groups import Groups, from_all_ranks, on_first_rank
from megatron_patch.tasks.base import MicroBatch
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import prepare, share
from megatron_patch.training.scores import SampleScore, joined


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
    datasets: dict[str, dict[str, int]]  #: in a mixture, each one's samples and tokens

    @property
    def loss(self) -> float | None:
        return self.summed_loss / self.labelled if self.labelled and math.isfinite(self.summed_loss) else None


def add_up(loss: torch.Tensor, step: Step[MicroBatch], groups: Groups) -> StepTotals:
    """Only reading ranks have a `step` with anything in it."""
    own = {name: sum(getattr(each, name) for each in step.batches) for name in ("labelled", "tokens", "flops")}
    own |= {"samples": step.samples, "rows": step.rows, "shrunk": step.shrunk}
    own["videos"] = sum("videos" in each.pixels for each in step.batches)
    named = Counter({("skipped", name): count for name, count in step.skipped.items()})
    named.update({("counts", name): count for name, count in step.counts.items()})
    named.update({(kind, name): count for name, its in step.datasets.items() for kind, count in its.items()})
    own["named"] = len(named)  # these take a second exchange, which most steps can do without
    sums = torch.cat([loss[None], loss.new_tensor(list(own.values()))])
    dist.all_reduce(sums)
    total = dict(zip(("loss", *own), sums.tolist(), strict=True))
    whole = {name: int(total[name]) for name in ("labelled", "tokens", "samples", "rows", "shrunk")}
    kinds: dict[str, dict[str, int]] = defaultdict(dict)
    for (kind, name), count in sorted(add_counts(named, groups).items()) if total["named"] else ():
        kinds[kind][name] = count
    return StepTotals(
        total["loss"],
        **whole,
        has_video=total["videos"] > 0,
        flops=total["flops"],
        skipped=kinds["skipped"],
        counts=kinds["counts"],
        datasets={name: {kind: kinds[kind][name] for kind in ("samples", "tokens")} for name in kinds["samples"]},
    )


def dataset_losses(scores: Iterable[SampleScore]) -> dict[str | None, float | None]:
    losses, labels = defaultdict[str | None, float](float), Counter[str | None]()
    for score in scores:
        losses[score.origin.dataset] += score.summed_loss
        labels[score.origin.dataset] += score.labels
    return {name: loss / labels[name] if math.isfinite(loss) else None for name, loss in losses.items()}


def add_counts[Name](own: Mapping[Name, int], groups: Groups) -> dict[Name, int]:
    return dict(sum(from_all_ranks(groups.everyone, Counter(own)), Counter()))


def add_ratios(own: Iterable[Mapping[str, Sequence[Any]]], groups: Groups) -> dict[str, float | None]:
    """Each name's numerators over its denominators, from every rank's `Engine.ratios`."""
    pairs = [(name, float(pair[0]), float(pair[1])) for ratios in own for name, pair in ratios.items()]
    above, below = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, numerator, denominator in itertools.chain(*from_all_ranks(groups.everyone, pairs)):
        above[name] += numerator
        below[name] += denominator
    return {n: above[n] / below[n] if below[n] and math.isfinite(above[n]) else None for n in sorted(above)}


def to_first_rank[T](own: T, groups: Groups) -> list[T]:
    """Every rank's on rank 0, and nothing on the others."""
    gathered: list[Any] = [None] * groups.everyone.size() if groups.everyone.rank() == 0 else []
    dist.gather_object(own, gathered or None, group=groups.everyone, group_dst=0)
    return gathered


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
        tflops = card.tflops if (card := known_card(torch.cuda.get_device_name())) else None
    return tflops and tflops * 1e12


ROUNDS_IN_FLIGHT = 4  #: micro-batches per pipeline stage that are run in one go


class ValidationDataError(UserError):
    """Every rank raises it at the same point, so that the run can still save."""


def evaluate(
    engine: Engine,
    sets: Mapping[str, BatchLoader[Any]],
    max_skipped: float,
    scores: dict[str, list[SampleScore]] | None = None,
) -> dict[str, Any]:
    """The metrics of an evaluation line; empty without a validation split. `sets` matter only on reading ranks.

    If all ranks give `scores`, rank 0's gets each set's samples, in their order: none if the task cannot tell them.
    """
    groups = engine.groups
    names = on_first_rank(groups.replica, lambda: list(sets))
    if not names:
        return {}
    totals = torch.zeros(len(names), 5, dtype=torch.float64, device=groups.device)  # as in `_summary`
    ratios: dict[str, list[dict]] = {name: [] for name in names}
    failures: list[str] = []
    with engine.evaluating():
        for name, total in zip(names, totals, strict=True):
            batches = _until_failure(sets[name].with_origins() if name in sets else (), failures)
            own_scores: list[SampleScore] = []
            at_once = ROUNDS_IN_FLIGHT * groups.layout.pipeline
            while True:
                taken = list(itertools.islice(batches, at_once))
                own = prepare(engine.task, [batch for batch, _ in taken], groups.device, [its for _, its in taken])
                some = share(own, groups)
                if not engine.most_micro_batches(len(some)):
                    break
                total[0] += engine.forward(some)
                ratios[name].append(engine.ratios)
                own_scores += engine.tally.read() if scores is not None else []
                if groups.reads_data:
                    total[1] += sum(each.labelled for each in some)
                    total[2] += sum(each.samples for each in some)
            if loader := sets.get(name):
                total[3:] = total.new_tensor([loader.skipped.total(), loader.samples])
            if scores is not None:
                scores[name] = joined(itertools.chain(*to_first_rank(own_scores, groups)))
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
