"""The page of one step of a run: its samples as that step drew them, the highest loss first."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_patch.data.browsing import Quota, Sample, sample_at
from megatron_patch.data.datasets.base import Dataset, draw_seed
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.inspection.run import open_viewer, write_page
from megatron_patch.inspection.stored_run import StoredRun
from megatron_patch.inspection.summary import Summary, summarise
from megatron_patch.inspection.survey import Survey
from megatron_patch.runtime.process import select_device
from megatron_patch.training.step_samples import StepSample, StepSamples


def inspect_step(run: StoredRun, found: StepSamples, page: Path, cards: int) -> Summary:
    select_device("cpu")
    config, data = run.config, run.config.data
    dataset = require_dataset(run.training_data(), "train", data)
    if dataset.fingerprint() != found.fingerprint:
        raise run.other_data()
    samples = _Samples(dataset, found.samples, config.train.seed)
    survey = _Survey(samples, open_viewer(run.location(), config, training=True))
    survey.run(None, cards, workers=0)
    scope = f"Step {found.step} had {len(found.samples):,} samples"
    scope += ", and was skipped." if found.skipped else "."
    if len(found.samples) > cards:
        scope += f" The page shows {cards:,} of them; --show sets how many."
    summary = replace(summarise(survey, data), scope=scope)
    write_page(page, survey, summary, data=f"Step {found.step} of {run.dir}", model="the run's model", cards=cards)
    return summary


class _Samples:
    unit = "samples"

    def __init__(self, dataset: Dataset, samples: Sequence[StepSample], seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        self._samples = sorted(samples, key=lambda each: -each.severity)
        self.known_size: int | None = len(samples)
        self.parts: dict[str, Quota] = {}
        for sample in samples:
            quota = self.parts.setdefault(self._part(sample), Quota())
            quota.size = quota.chosen = quota.size + 1
            quota.share = quota.size / len(samples)

    def choose(self, limit: int | None) -> Iterator[StepSample]:
        return iter(self._samples)

    def load(self, handle: StepSample) -> list[Sample]:
        sample = sample_at(self._dataset, handle.origin.index, self._part(handle))
        notes = [sample.label, handle.origin.dataset, None if handle.loss is None else f"loss {handle.loss:.4g}"]
        if handle.pieces:
            notes.append(f"only its piece(s) {', '.join(str(number + 1) for number in handle.pieces)}")
        label, seed = "; ".join(filter(None, notes)), draw_seed(self._seed, handle.origin.position)
        return [replace(sample, label=label, draw_seed=seed, pieces=handle.pieces)]

    def _part(self, sample: StepSample) -> str:
        return sample.origin.dataset or self._dataset.name


class _Survey(Survey):
    def examples(self, count: int) -> Iterator[Sample]:
        for handle in itertools.islice(self.samples.choose(None), count):
            yield from self.samples.load(handle)

    def encode(self, sample: Sample) -> Sequence[Any]:
        pieces = super().encode(sample)
        return [piece for number, piece in enumerate(pieces) if number in sample.pieces] if sample.pieces else pieces
