"""One layout's memory and time, and the split of its layers that suits them."""

import functools
import heapq
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megatron_patch.config.schema import Config
from megatron_patch.planning.cards import Card
from megatron_patch.planning.job import Job, most_micro_batches
from megatron_patch.planning.keys import TRIED_KEYS
from megatron_patch.planning.memory import GIB, Peak, RankMemory, Recomputed
from megatron_patch.planning.sizes import Sizes
from megatron_patch.planning.timing import Timing, pipeline_seconds
from megatron_patch.runtime.layout import Layout, stage_ranges

UNAVOIDABLE_SHARE = 0.8  #: of the middle rank's recomputation, what no other split is taken to get below


class Rank(NamedTuple):
    """One place in the pipeline."""

    lack: float  #: bytes, for the dearest micro-batch with all the recomputation allowed; below 0 if it fits
    stages: list[float]  #: the seconds of a usual micro-batch in each
    update: float
    recomputes: bool  #: for a usual micro-batch

    @property
    def seconds(self) -> float:
        return sum(self.stages)

    @property
    def burden(self) -> tuple[float, float]:
        return max(0, self.lack), self.seconds


@dataclass(frozen=True)
class Option:
    trial: "Trial"
    layout: Layout
    overflow: float
    step_seconds: float
    recomputes: bool

    @property
    def fits(self) -> bool:
        return not self.overflow

    @functools.cached_property
    def config(self) -> Config:
        config, layout = self.trial.config, self.layout
        split = list(layout.stage_layers) if layout.pipeline > 1 else None
        parallel = replace(config.parallel, virtual_pipeline=layout.virtual_pipeline, stage_layers=split)
        return replace(config, parallel=parallel)

    @functools.cached_property
    def keys(self) -> dict[str, Any]:
        return {key: self.config[key] for key in TRIED_KEYS}

    @functools.cached_property
    def ranks(self) -> list[tuple[Peak, Recomputed]]:
        """On the dearest micro-batch, as a run would choose its recomputation."""
        trial, layout = self.trial, self.layout
        return [trial.job.dearest_peak(trial.config, layout, rank, trial.total) for rank in range(layout.pipeline)]

    @property
    def peak(self) -> Peak:
        return max((peak for peak, _ in self.ranks), key=lambda peak: peak.needed)

    @property
    def recomputed(self) -> Recomputed:
        return Recomputed(max(recomputed.decoder for _, recomputed in self.ranks), self.ranks[0][1].tower)


class Trial:
    """An arrangement of the ranks and a micro-batch size. The layouts that it is given differ only in their stages."""

    def __init__(self, job: Job, card: Card, timing: Timing, config: Config, layout: Layout) -> None:
        self.job, self.config, self.layout, self.total, self._timing = job, config, layout, card.memory * GIB, timing
        self._count, work = job.micro_batches(config, layout.data)
        self._pace = timing.pace(layout, work)
        experts = job.trained["experts"] / layout.pipeline
        dense = job.trained.total() / layout.pipeline - experts
        each = self._pace.total / layout.pipeline
        self._mean_update = timing.update(layout, dense / layout.tensor, experts / layout.expert, each)

    def least_seconds(self, chunks: int | None = None) -> float:
        """With so many virtual stages, all alike, and no recomputation. By default also with no bubble."""
        ranks = self.layout.pipeline
        each = self._pace.total / ranks + (chunks or 1) * self._pace.hop
        turns = replace(self.layout, virtual_pipeline=chunks).runnable_count(self._count) if chunks else self._count
        return (turns + ((ranks - 1) / chunks if chunks else 0)) * each + self._mean_update

    def unrecomputed_seconds(self, layout: Layout) -> float:
        stages = list(map(self._pace.stage, stage_ranges(layout.stage_layers)))
        ranks = [stages[rank :: layout.pipeline] for rank in range(layout.pipeline)]
        return pipeline_seconds(layout, ranks, self._count) + self._mean_update

    def excess_state(self) -> float:
        """The bytes by which weights, gradients and optimizer state overflow, however the layers are split."""
        ranks = (self.job.memory.rank(self.layout, rank) for rank in _probed(self.layout))
        return min(memory.state for memory in ranks) - self.total

    def probe(self, layout: Layout) -> tuple[float, float]:
        """From a few ranks: by what any split like this would overflow, and the least factor on its time."""
        middle, *ends = _probed(layout)
        if ends and (overflow := self._dearest_lack(self.job.memory.rank(_lightest_first(layout), 0, self.total))) > 0:
            return overflow, 1  # the tower cannot be moved
        rank = self._rank(layout, middle)
        overflow = rank.lack
        for end in ends if overflow > 0 else ():
            overflow = min(overflow, self._dearest_lack(self.job.memory.rank(layout, end, self.total)))
        unrecomputed = sum(map(self._pace.stage, stage_ranges(layout.stage_layers)[middle :: layout.pipeline]))
        return max(0, overflow), 1 + UNAVOIDABLE_SHARE * (rank.seconds / unrecomputed - 1)

    def split_by_work(self, chunks: int) -> Layout:
        """Each further layer goes to the stage that has the least to do."""
        pace, layers, stages = self._pace, sum(self.layout.stage_layers), self.layout.pipeline * chunks
        ends = [(stage == 0) * pace.front + (stage == stages - 1) * pace.head for stage in range(stages)]
        # Of equals the later comes first, which has fewer micro-batches in flight.
        counts, loads = [1] * stages, sorted((load, -stage) for stage, load in enumerate(ends))
        for _ in range(layers - stages):
            load, stage = loads[0]
            counts[-stage] += 1
            heapq.heapreplace(loads, (load + pace.both[-1] / layers, stage))
        return replace(self.layout, virtual_pipeline=chunks, stage_layers=tuple(counts))

    def option(self, layout: Layout, resplit: bool = False) -> Option:
        """To `resplit` is to move layers off the rank that overflows most, or that recomputation makes the slowest."""
        ranks = [self._rank(layout, rank) for rank in range(layout.pipeline)]
        seconds = pipeline_seconds(layout, [rank.stages for rank in ranks], self._count)
        seconds += max(rank.update for rank in ranks)
        recomputes = any(rank.recomputes for rank in ranks)
        first = Option(self, layout, max(rank.burden[0] for rank in ranks), seconds, recomputes)
        if not resplit or (first.fits and not recomputes):
            return first
        for _ in range(sum(layout.stage_layers)):
            if not (moved := self._relieve(layout, ranks)):
                break
            layout = moved
        last = first if layout == first.layout else self.option(layout)
        return min(first, last, key=lambda each: (each.overflow, each.step_seconds))

    def _relieve(self, layout: Layout, ranks: list[Rank]) -> Layout | None:
        """One move, which it also makes in `ranks`."""
        places, counts = range(layout.pipeline), layout.stage_layers
        worst = max(places, key=lambda rank: ranks[rank].burden)
        if not (givers := [chunk for chunk, count in enumerate(counts[worst :: layout.pipeline]) if count > 1]):
            return None
        source = worst + layout.pipeline * max(givers, key=ranks[worst].stages.__getitem__)
        others = [rank for rank in reversed(places) if rank != worst]
        emptiest = sorted(others, key=lambda rank: ranks[rank].lack)
        quickest = sorted(others, key=lambda rank: ranks[rank].burden)
        for taker in dict.fromkeys(quickest[:1] + (emptiest if ranks[worst].lack > 0 else quickest)[:2]):
            target = taker + layout.pipeline * ranks[taker].stages.index(min(ranks[taker].stages))
            split = tuple(count - (stage == source) + (stage == target) for stage, count in enumerate(counts))
            moved = replace(layout, stage_layers=split)
            if (taken := self._rank(moved, taker)).burden < ranks[worst].burden:
                ranks[worst], ranks[taker] = self._rank(moved, worst), taken
                return moved
        return None

    def _rank(self, layout: Layout, rank: int) -> Rank:
        """Between the least and the most recomputation, time is taken to rise as memory falls."""
        memory, timing = self.job.memory.rank(layout, rank, self.total), self._timing
        least, most = self._recomputation(memory)
        lack, stages = self._dearest_lack(memory), timing.stages(layout, self._pace, rank, least)
        if recomputes := least != most and (over := self._lack(memory, self._usual, least, self._count)) > 0:
            spare = 0 if lack > 0 else max(0, -self._lack(memory, self._usual, most, self._count))
            slowest = timing.stages(layout, self._pace, rank, most)
            stages = [low + (high - low) * over / (over + spare) for low, high in zip(stages, slowest, strict=True)]
        update = timing.update(layout, memory.trained_dense, memory.trained_experts, sum(stages))
        return Rank(lack, stages, update, recomputes)

    @functools.cached_property
    def _usual(self) -> Sizes:
        return self.job.usual(self.config, self.layout.data)

    def _dearest_lack(self, memory: RankMemory) -> float:
        count = most_micro_batches(self.config, self.layout.data)
        return self._lack(memory, self.job.dearest(self.config), self._recomputation(memory)[1], count)

    def _lack(self, memory: RankMemory, sizes: Sizes, recomputed: Recomputed, count: int) -> float:
        return memory.peak(sizes, recomputed, count).needed - self.total

    def _recomputation(self, memory: RankMemory) -> tuple[Recomputed, Recomputed]:
        """The least and the most that the keys allow."""
        layout, model = memory.layout, self.job.memory
        least = model.rank(layout, memory.rank).recomputed(self._usual, self._count)
        decoder = (
            max(layout.stage_layers[memory.rank :: layout.pipeline]) if layout.recompute == "auto" else least.decoder
        )
        chooses_tower = layout.recompute_tower == "auto" and memory.rank == 0
        return least, Recomputed(decoder, len(model.tower_backward) or 1 if chooses_tower else least.tower)


def _lightest_first(layout: Layout) -> Layout:
    """With one layer in each stage of the first rank. The next rank takes the others."""
    counts = list(layout.stage_layers)
    for stage in range(0, len(counts), layout.pipeline):
        moved = max(0, counts[stage] - 1)
        counts[stage : stage + 2] = counts[stage] - moved, counts[stage + 1] + moved
    return replace(layout, stage_layers=tuple(counts))


def _probed(layout: Layout) -> list[int]:
    """The middle of the pipeline, and its ends."""
    return list(dict.fromkeys([layout.pipeline // 2, layout.pipeline - 1, 0]))
