"""The layouts of a job, the fastest that fits first.

There are tens of thousands. Each waits in a queue under a time that it should not beat, and is looked at more closely
only when it comes up: its micro-batch size, its virtual stages, its split by work, and last its memory.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from megatron_patch.config.schema import Config, ParallelConfig
from megatron_patch.errors import UserError
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.planning.cards import Card
from megatron_patch.planning.job import Job
from megatron_patch.planning.keys import DEFAULTS, TRIED_KEYS
from megatron_patch.planning.options import Option, Trial
from megatron_patch.planning.timing import Timing
from megatron_patch.runtime.layout import Layout

MOST_JOINED_ROWS = 32  #: a larger micro-batch gains nothing
SELECTIVE_GAIN = 1.03  #: that it needs over `auto`, since it also recomputes micro-batches that would fit

type _Waiting = tuple[float, Option | Callable[[], Iterator[_Waiting]]]  #: the least time, and what comes next


class Planner:
    def __init__(
        self, job: Job, card: Card, device: str, ranks: int, free: Collection[str], frugal: bool = False
    ) -> None:
        """`free` are those of `TRIED_KEYS` that it may change.

        A `frugal` one spreads experts and sequences as widely as it can. That tells much sooner whether anything fits.
        """
        self.job, self.card, self.device, self.ranks, self.free = job, card, device, ranks, free
        self._is_frugal = frugal
        self._trial = functools.partial(Trial, job, card, Timing(job, card))
        self._split = None if "parallel.stage_layers" in free else job.config.parallel.stage_layers
        self._given = {key: job.config[key] for key in TRIED_KEYS}
        self._refusal: UserError | None = None
        self._refused_kinds: set[frozenset[str]] = set()
        self._plainest_options: dict[Trial, Option] = {}
        self._too_large: list[tuple[tuple[bool, float], Trial]] = []

    def best(self, count: int) -> list[Option]:
        """If none fits, those that come nearest."""
        if fitting := self.fastest(count):
            return fitting
        nearest: dict[tuple[int, ...], Option] = {}
        for _, trial in sorted(self._too_large, key=lambda each: each[0]):
            if len(nearest) < 2 * count and (sizes := _sizes(trial.layout)) not in nearest:
                option = self._plainest(trial)
                if self._is_accepted(option):
                    nearest[sizes] = option
        if not nearest:
            raise UserError(f"No layout of {self.ranks} GPUs goes with these keys. {self._refusal}")
        return sorted(nearest.values(), key=lambda each: (each.overflow, each.step_seconds))[:count]

    def fastest(self, count: int) -> list[Option]:
        """Of those that fit. Any two differ in their tensor-, pipeline-, context- or expert-parallel ranks."""
        return sorted(itertools.islice(self._fitting(), count), key=lambda each: each.step_seconds)

    def _fitting(self) -> Iterator[Option]:
        order, listed = itertools.count(), set()
        queue = [(seconds, next(order), sizes, step) for sizes, (seconds, step) in self._legal()]
        heapq.heapify(queue)
        while queue:
            _, _, sizes, step = heapq.heappop(queue)
            if sizes in listed:
                continue
            if not isinstance(step, Option):
                for seconds, later in step():
                    heapq.heappush(queue, (seconds, next(order), sizes, later))
            elif self._is_accepted(step):
                listed.add(sizes)
                yield step

    def judge(self, config: Config) -> Option:
        """The layout that `train` makes of these keys."""
        layout = plan_layout(config, self.job.source.architecture, self.device, self.ranks)
        return self._trial(config, layout).option(layout)

    def _choices(self, key: str, tried: Collection[Any]) -> Collection[Any]:
        return tried if key in self.free else [self._given[key]]

    def _legal(self) -> Iterator[tuple[tuple[int, ...], _Waiting]]:
        seen, smallest = set(), min(self._choices("train.micro_batch_size", [None]))
        for parallel in self._arrangements():
            config = replace(_with_train(self.job.config, micro_batch_size=smallest), parallel=parallel)
            try:
                layout = plan_layout(config, self.job.source.architecture, self.device, self.ranks)
            except UserError as error:
                self._refusal = self._refusal or error
                continue
            if layout not in seen:  # the keys may say the same in two ways
                seen.add(layout)
                batched = self._batched(config, layout)
                extremes = [batched[0], batched[-1]] if len(batched) > 1 else batched
                seconds = min(self._trial(each, layout).least_seconds() for each in extremes)
                yield _sizes(layout), (seconds, functools.partial(self._try_batches, batched, layout))

    def _arrangements(self) -> Iterator[ParallelConfig]:
        """With even stages, and as few as may be. `plan_layout` says which of them are legal."""
        given, layers = self.job.config.parallel, self.job.source.architecture.decoder.layers
        stated = len(self._split or ())
        pipelines = _divisors(self.ranks)
        if stated > 1 or min(self._choices("parallel.virtual_pipeline", [1])) > 1:
            pipelines = pipelines[1:] or pipelines
        for pipeline in self._choices("parallel.pipeline", pipelines):
            needed = max(1, stated // pipeline) if pipeline > 1 else 1
            (chunks,) = self._choices("parallel.virtual_pipeline", [needed])
            stages = pipeline * chunks
            even = [(layers + stage) // stages for stage in range(stages)] if stages <= layers else None
            staged = replace(given, pipeline=pipeline, virtual_pipeline=chunks, stage_layers=self._split or even)
            yield from self._within_stage(staged, max(1, self.ranks // pipeline))

    def _within_stage(self, staged: ParallelConfig, ranks: int) -> Iterator[ParallelConfig]:
        experts = self.job.source.architecture.decoder.experts
        expert_sizes = _divisors(math.gcd(ranks, experts.count)) if experts else [1]
        sequence_modes = [True, False]
        if self._is_frugal:
            expert_sizes, sequence_modes = expert_sizes[-1:], [True]
        for tensor in self._choices("parallel.tensor", _divisors(ranks)):
            for context, expert, sequence, vision in itertools.product(
                self._choices("parallel.context", _divisors(max(1, ranks // tensor))),
                self._choices("parallel.expert", expert_sizes),
                self._choices("parallel.sequence", sequence_modes if tensor > 1 else [False]),
                self._choices("parallel.vision", ["tensor", "data"] if tensor > 1 else [None]),
            ):
                yield replace(staged, tensor=tensor, context=context, expert=expert, sequence=sequence, vision=vision)

    def _batched(self, config: Config, layout: Layout) -> list[Config]:
        """With each micro-batch size, from the least memory up."""
        rows = config.train.global_batch_size // layout.data
        sizes = [size for size in range(1, MOST_JOINED_ROWS + 1) if rows % size == 0]
        if self.job.workload.micro_batches(config, layout.data)[0] == rows:
            sizes.remove(1)  # no rows would be joined anyway
        return [
            _with_train(config, micro_batch_size=n) for n in self._choices("train.micro_batch_size", [None, *sizes])
        ]

    def _try_batches(self, batched: list[Config], layout: Layout) -> Iterator[_Waiting]:
        trials = [self._trial(config, layout) for config in batched]
        if (excess := trials[0].excess_state()) > 0:
            self._too_large.append(((True, excess), trials[0]))
            return
        counts = range(layout.virtual_pipeline, self._most_chunks(layout) + 1)
        seconds = [min(map(trial.least_seconds, counts)) for trial in trials]
        yield min(seconds), functools.partial(self._try_chunks, trials, seconds, counts)

    def _try_chunks(self, trials: list[Trial], seconds: list[float], counts: range) -> Iterator[_Waiting]:
        """Of the first trial. The others' larger micro-batches, and more virtual stages, only take more memory."""
        trial, *larger = trials
        if factor := self._slowdown(trial, trial.layout):
            for chunks in counts:
                yield factor * trial.least_seconds(chunks), functools.partial(self._try_split, trial, chunks, factor)
            if larger:
                yield factor * min(seconds[1:]), functools.partial(self._try_chunks, larger, seconds[1:], counts)

    def _try_split(self, trial: Trial, chunks: int, factor: float) -> Iterator[_Waiting]:
        layout = self._staged(trial, chunks)
        yield factor * trial.unrecomputed_seconds(layout), functools.partial(self._try_some_ranks, trial, layout)

    def _try_some_ranks(self, trial: Trial, layout: Layout) -> Iterator[_Waiting]:
        if layout.virtual_pipeline > trial.layout.virtual_pipeline and not self._plainest(trial).fits:
            return
        if factor := self._slowdown(trial, layout):
            yield factor * trial.unrecomputed_seconds(layout), functools.partial(self._try_memory, trial, layout)

    def _slowdown(self, trial: Trial, layout: Layout) -> float | None:
        """What recomputation will at least multiply its time by, or None if it cannot fit."""
        overflow, factor = trial.probe(layout)
        if overflow:
            self._too_large.append(((False, overflow), trial))
        return None if overflow else factor

    def _try_memory(self, trial: Trial, layout: Layout) -> Iterator[_Waiting]:
        is_plainest = layout.virtual_pipeline == trial.layout.virtual_pipeline
        option = self._plainest(trial) if is_plainest else trial.option(layout, resplit=not self._split)
        if not option.fits:
            self._too_large.append(((False, option.overflow), trial))
            return
        if option.recomputes and layout.recompute == "auto" and "train.recompute" in self.free:
            layout = replace(layout, recompute="selective")
            other = self._trial(_with_train(trial.config, recompute="selective"), layout).option(layout)
            if other.fits and SELECTIVE_GAIN * other.step_seconds < option.step_seconds:
                option = other
        yield option.step_seconds, option

    def _plainest(self, trial: Trial) -> Option:
        """With the fewest virtual stages."""
        if trial not in self._plainest_options:
            layout = self._staged(trial, trial.layout.virtual_pipeline)
            self._plainest_options[trial] = trial.option(layout, resplit=not self._split)
        return self._plainest_options[trial]

    def _most_chunks(self, layout: Layout) -> int:
        is_free = "parallel.virtual_pipeline" in self.free and not self._split and layout.pipeline > 1
        return sum(layout.stage_layers) // layout.pipeline if is_free else layout.virtual_pipeline

    def _staged(self, trial: Trial, chunks: int) -> Layout:
        return trial.layout if self._split else trial.split_by_work(chunks)

    def _is_accepted(self, option: Option) -> bool:
        """By all that `train` checks. A task that refuses some kinds of parallelism is not asked about them again."""
        kinds = frozenset(key for key, value in option.keys.items() if value != DEFAULTS[key])
        if any(refused <= kinds for refused in self._refused_kinds):
            return False
        try:
            self.job.check(option.config, self.device, self.ranks)
        except UserError as error:
            self._refusal = error
            self._refused_kinds.add(kinds)
            return False
        return True


def _sizes(layout: Layout) -> tuple[int, ...]:
    return layout.tensor, layout.pipeline, layout.context, layout.expert


def _with_train(config: Config, **keys: Any) -> Config:
    return replace(config, train=replace(config.train, **keys))


@functools.cache
def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
