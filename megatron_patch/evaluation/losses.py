"""One model's loss and token accuracy in Megatron: in all, for each dataset, and for each row."""

import gc
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from megatron_patch.data.origins import SampleOrigin
from megatron_patch.data.skips import check_skipped
from megatron_patch.errors import UserError
from megatron_patch.evaluation.comparison import TOKEN_ACCURACY
from megatron_patch.evaluation.models import Candidate
from megatron_patch.evaluation.request import Request
from megatron_patch.evaluation.rows import SurveyedRow, as_dataset, places_in
from megatron_patch.inference.placement import enough_memory
from megatron_patch.runtime.groups import Groups
from megatron_patch.runtime.progress import show_progress
from megatron_patch.tasks.base import MicroBatch, Task, make_task
from megatron_patch.training import measuring
from megatron_patch.training.engine import Engine
from megatron_patch.training.scores import SampleScore

_NOTHING = {"eval_loss": None, "eval_token_accuracy": None, "eval_labelled_tokens": 0, "eval_samples": 0}
_LESS_MEMORY = "Split the model with parallel.tensor, .pipeline or .expert, or lower data.seq_length."

type _Referenced = tuple[tuple[SampleOrigin, ...], torch.Tensor | None]


@dataclass(frozen=True)
class Measured:
    figures: dict[str, Any]  #: as in a run's evaluation line, with the reasons for its skips
    rows: list[dict[str, Any]]  #: the fields of each row's line; true only on the first rank
    input_tokens: int


class _CountingEngine(Engine):
    tokens = samples = 0  #: that this rank has read
    on_forward: Callable[[], None]
    references: deque[_Referenced]  #: of the micro-batches to come

    def forward(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        self._count(micro_batches)
        return super().forward(micro_batches)

    def with_references(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        return list(map(self._with_reference, micro_batches))

    def _with_reference(self, micro_batch: MicroBatch) -> MicroBatch:
        origins, reference = self.references.popleft() if self.references else (None, None)
        if origins != micro_batch.origins:
            raise UserError("Other rows could be read for the model than for its reference. Run the command again.")
        return replace(micro_batch, reference=reference)

    def _count(self, micro_batches: list[MicroBatch]) -> None:
        if self.groups.reads_data:
            self.tokens += sum(each.tokens for each in micro_batches)
            self.samples += sum(each.samples for each in micro_batches)
        self.on_forward()


class _ReferenceEngine(_CountingEngine):
    """Has the reference's weights, and only fills `references`. So the two models are never in memory together."""

    as_reference = nullcontext

    def forward(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        self._count(micro_batches)
        self.references += [(each.origins, each.reference) for each in Engine.with_references(self, micro_batches)]
        return torch.zeros((), device=self.groups.device)


def measure(candidate: Candidate, request: Request, surveyed: list[SurveyedRow], groups: Groups) -> Measured:
    """All ranks call it. Nothing refers to the model afterwards."""
    groups, places = replace(groups, layout=candidate.layout), places_in(surveyed)
    skipped: dict[str, Counter[str]] = {row.dataset: Counter() for row in surveyed}
    for row in surveyed:
        skipped[row.dataset].update([row.fault.reason] if row.fault else [])
    scores: dict[str, list[SampleScore]] = {}
    figures: dict[str, Any] = {}
    tokens = 0
    if places:
        task, sets = make_task(candidate.source, candidate.config), {}
        if groups.reads_data:
            dataset = as_dataset(request.rows, surveyed, request.asking.wording)
            sets = dict(task.validation(dataset, groups.megatron.dp.rank(), groups.layout.data))
        own_samples = sum(map(len, places.values())) / groups.layout.data  # about
        references = deque[_Referenced]()

        def run(title: str, kind: type[_CountingEngine], task: Task) -> tuple[dict[str, Any], int]:
            with enough_memory(_LESS_MEMORY), show_progress(lambda: title, groups.everyone.rank() == 0) as update:
                engine = kind.for_evaluation(task, groups)
                engine.references = references
                engine.on_forward = lambda: update(min(engine.samples / own_samples, 1))
                return measuring.evaluate(engine, sets, 1.0, scores), engine.tokens

        if candidate.reference:
            run("Reference", _ReferenceEngine, make_task(candidate.reference.source, candidate.config))
            gc.collect()  # a model is held by cycles
        figures, own_tokens = run("Loss", _CountingEngine, task)
        tokens = int(measuring.add_sums([own_tokens], groups)[0])
        own = {(name, kind): count for name, loader in sets.items() for kind, count in loader.skipped.items()}
        for (name, kind), count in measuring.add_counts(own, groups).items():
            skipped[name][kind.partition("/")[0]] += count
    everywhere = sum(skipped.values(), Counter[str]())
    if "data.max_skipped" in request.keys:
        judged = sum(row.samples or 1 for row in surveyed)
        check_skipped(everywhere, judged, candidate.config.data.max_skipped, "validation")
    of_datasets = figures.pop("datasets", {})
    datasets = {name: _with_skips(of_datasets.get(name, {}), own) for name, own in skipped.items()}
    rows = _by_row(surveyed, scores)
    if any(scores.values()) and TOKEN_ACCURACY not in figures:
        rows = [row | {"correct": None} for row in rows]
    return Measured(_with_skips(figures, everywhere) | {"datasets": datasets}, rows, tokens)


def _with_skips(figures: dict[str, Any], skipped: Counter[str]) -> dict[str, Any]:
    return _NOTHING | figures | {"eval_skipped": skipped.total(), "skipped": dict(skipped.most_common())}


def _by_row(surveyed: list[SurveyedRow], scores: dict[str, list[SampleScore]]) -> list[dict[str, Any]]:
    places, of_row = places_in(surveyed), defaultdict(list)
    for name, own in scores.items():
        for score in own:
            of_row[places[name][score.origin.index][0]].append(score)
    return [
        {
            "loss": sum(score.summed_loss for score in of_row[number]) if of_row[number] else None,
            "labels": sum(score.labels for score in of_row[number]),
            "correct": sum(score.correct for score in of_row[number]),
        }
        for number in range(len(surveyed))
    ]
