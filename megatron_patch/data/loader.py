"""The loaders. Training's gives the same global batches in any layout, and any layout can resume its saved position.

That position is the state of each sampler. Which rank decodes a row and trains on it changes nothing that is saved.
"""

import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import TrainConfig
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.origins import SampleOrigin
from megatron_patch.data.packing import balance, best_fit_packs
from megatron_patch.data.rows import Built, PlannedRow, RowEncoder, RowJobs, count_in_pieces
from megatron_patch.data.sampler import Exchange, Packing, Planner, Sampler, SamplerState
from megatron_patch.data.skips import MIN_SAMPLES_JUDGED, SkipLimit, SkipLog
from megatron_patch.data.workers import Workers, keep_ahead, run_ahead
from megatron_patch.errors import UserError

STATE_VERSION = 1

#: More samplers mean less planning per rank, and more half-used packing buffers.
MIN_ROWS_PER_SAMPLER = 16
MIN_SAMPLES_PER_SAMPLER = 4096
_ORDER = ("the dataset's fingerprint", "the seed", "data.shuffle")  #: what gives a position its meaning
_ENTRIES = "data.streams"  #: the stored name for the number of entries in a saved position


@dataclass(frozen=True)
class Step[BatchT]:
    """One rank's share of a global batch. The counts add up over the data-parallel ranks."""

    batches: list[BatchT]
    samples: int  #: of the dataset that this step finishes, skipped ones included, so that a pass adds up to its size
    skipped: dict[str, int]  #: by "reason/modality"
    shrunk: int = 0  #: samples whose media were made smaller to fit a row
    cost: float = 0.0  #: estimated for this rank's rows; 0 if the loader was given no estimate
    counts: dict[str, int] = field(default_factory=dict)  #: the sum of the pieces' own `counts`
    rows: int = 0
    datasets: dict[str, Counter[str]] = field(default_factory=dict)  #: in a mixture, each one's samples and tokens
    origins: list[tuple[SampleOrigin, ...]] = field(default_factory=list)  #: for each batch, those of its pieces


@dataclass(frozen=True)
class _StartedStep[BatchT]:
    rows: list[PlannedRow]
    batches: list[Callable[[], Built[BatchT]]]
    states: list[SamplerState]  #: of each sampler, after this step


def _count_samplers(config: DataConfig, global_batch_size: int, samples: int) -> int:
    """For a new run. It divides the global batch, and `data.streams` if that is set."""
    if not config.shuffle:
        return 1
    most = max(1, min(global_batch_size // MIN_ROWS_PER_SAMPLER, samples // MIN_SAMPLES_PER_SAMPLER))
    multiple = math.gcd(global_batch_size, config.streams or global_batch_size)
    return max(count for count in range(1, most + 1) if multiple % count == 0)


class StepLoader[BatchT]:
    def __init__(
        self,
        dataset: Dataset,
        encoder: RowEncoder[BatchT],
        config: DataConfig,
        train: TrainConfig,
        *,
        dp_rank: int,
        dp_size: int,
        cost: Callable[[Any], float] | None = None,
        exchange: Exchange | None = None,
        timeout_seconds: float | None = None,
    ) -> None:
        """`cost` estimates the work of one of the encoder's pieces, and balancing needs it.

        With an `exchange`, the ranks share out the planning, and all must call `next_step` equally often. Without one,
        each plans the whole step by itself. The steps are the same either way.
        """
        train.check_divides(dp_size)
        self.samples_per_pass, self.fingerprint = len(dataset), dataset.fingerprint()
        self._config, self._train, self._rank, self._ranks = config, train, dp_rank, dp_size
        self._cost, self._balances, self._exchange = cost, bool(cost and config.balance), exchange
        self._fixed = {
            "the loader's format": STATE_VERSION,
            **dict(zip(_ORDER, (self.fingerprint, train.seed, config.shuffle), strict=True)),
            "train.global_batch_size": train.global_batch_size,
        }
        samplers = _count_samplers(config, train.global_batch_size, len(dataset))
        self._states = [SamplerState(position) for position in range(samplers)]
        self._jobs = RowJobs(dataset, encoder, seed=train.seed, shuffle=config.shuffle)
        self.workers = Workers(self._jobs, config.workers, timeout_seconds)
        self._depth = min(config.workers, 2)  # steps that are being decoded, and as many again being planned
        self._steps: Generator[_StartedStep[BatchT]] | None = None
        self._new_limit = partial(SkipLimit, config.max_skipped, len(dataset), min(MIN_SAMPLES_JUDGED, len(dataset)))
        self._decode_limit = self._new_limit()
        self._skip_log = SkipLog()

    def next_step(self) -> Step[BatchT]:
        if self._steps is None:
            self._steps = keep_ahead(self._start_steps(self._states), self._depth)
        try:
            started = next(self._steps)
            built = [wait() for wait in started.batches]
            skips = [skip for row in started.rows for skip in row.skips]
            for position, skip in itertools.chain.from_iterable(each.outcomes for each in built):
                self._decode_limit.see(position, skip)
                if skip:
                    skips.append(skip)
        except BaseException:
            self._drop_read_ahead()  # a second call meets the same step, not the one after it
            raise
        self._states = started.states
        return Step(
            batches=[each.batch for each in built if each.batch is not None],
            samples=sum(row.samples for row in started.rows),
            skipped=dict(self._skip_log.count(skips)),
            shrunk=sum(piece.shrunk for row in started.rows for _, piece in row.pieces),
            cost=sum(row.cost for row in started.rows),
            counts=dict(count_in_pieces(started.rows)),
            rows=len(started.rows),
            datasets=self._by_dataset(started.rows, {at for each in built for at, skip in each.outcomes if skip}),
            origins=[each.origins for each in built if each.batch is not None],
        )

    def pass_over(self, steps: int) -> list[int]:
        """Uses them up without reading a pixel. Returns this rank's `Step.samples` of each."""
        self._drop_read_ahead()
        samples = []
        with closing(self._planner(len(self._states)).steps(self._states, self._depth)) as plans:
            for rows, states in itertools.islice(plans, steps):
                samples.append(sum(row.samples for row in rows))
                self._states = states
        return samples

    def _by_dataset(self, rows: list[PlannedRow], undecoded: set[int]) -> dict[str, Counter[str]]:
        totals: dict[str, Counter[str]] = {}
        for drawn, piece in (each for row in rows for each in row.pieces):
            if drawn.position not in undecoded and (name := drawn.origin.dataset):
                totals.setdefault(name, Counter()).update(samples=1, tokens=piece.length)
        return totals

    def state_dict(self) -> dict[int, bytes]:
        """JSON for this rank's share of the samplers, by their numbers, as of the last step handed out."""
        fixed = self._fixed | {_ENTRIES: len(self._states)}
        own = range(self._rank, len(self._states), self._ranks)
        return {n: json.dumps({"fixed": fixed, "place": asdict(self._states[n])}).encode() for n in own}

    def load_state_dict(self, saved: Mapping[int, bytes]) -> None:
        """`saved` has the entries of all ranks. The run keeps the number of samplers that it began with."""
        fixed, states = _read_state(saved)
        for name, value in self._fixed.items():
            if fixed.get(name) != value:
                raise UserError(
                    f"The saved data position cannot be restored, because {name} was {fixed.get(name)} and is now "
                    f"{value}. Change it back, or branch off with run.from and a new run.dir."
                )
        self._drop_read_ahead()
        self._states = states

    def follow(self, saved: Mapping[int, bytes], same_rows: bool) -> int | None:
        """Goes on from a position that was saved under other keys, as nearly as it can without passing a sample over.

        Returns how many samples lie before its new position, or None if that is exactly the saved one.
        """
        fixed, states = _read_state(saved)
        if fixed == self._fixed and same_rows:
            self._states = states
            return None
        if any(fixed.get(name) != self._fixed[name] for name in _ORDER):
            return 0
        samplers, positions = len(self._states), [state.position for state in states]
        if len(states) != samplers:
            positions = [min(positions) + (sampler - min(positions)) % samplers for sampler in range(samplers)]
        self._states = list(map(SamplerState, positions))
        return sum(position // samplers for position in positions)

    def close(self) -> None:
        self._drop_read_ahead()
        self.workers.close()

    def _drop_read_ahead(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps = None

    def _start_steps(self, start: list[SamplerState]) -> Iterator[_StartedStep[BatchT]]:
        with closing(self._planner(len(start)).steps(start, self._depth)) as plans:
            for rows, states in plans:
                groups = [[rows[number] for number in numbers] for numbers in self._micro_batches(rows) if numbers]
                yield _StartedStep(rows, [self.workers.submit("build", group, True) for group in groups], states)

    def _planner(self, samplers: int) -> Planner:
        batch_size, packing = self._train.global_batch_size, None
        if self._config.packing:
            window_rows = max(self._config.packing_buffer, batch_size // samplers)
            packing = Packing(window_rows * self._config.seq_length, batch_size // samplers)
        # One sampler cannot be shared out, so each rank runs it, unless each would then fetch every sample.
        exchanges = self._ranks > 1 and (samplers > 1 or self._jobs.dataset.is_remote)
        return Planner(
            Sampler(self._jobs, self.workers, stride=samplers, packing=packing, limit=self._new_limit),
            rows_per_step=batch_size,
            fills_steps=self._train.fills_steps,
            rank=self._rank,
            ranks=self._ranks,
            cost=self._cost,
            balances=self._balances,
            exchange=self._exchange if exchanges else None,
        )

    def _micro_batches(self, rows: list[PlannedRow]) -> list[list[int]]:
        if (size := self._train.micro_batch_size) is None:
            return best_fit_packs([row.length for row in rows], self._config.seq_length)
        if self._balances:
            return balance([row.cost for row in rows], math.ceil(len(rows) / size))
        return list(map(list, itertools.batched(range(len(rows)), size)))


def _read_state(saved: Mapping[int, bytes]) -> tuple[dict[str, Any], list[SamplerState]]:
    """What was fixed when it was saved, and each sampler's state."""
    try:
        entries = [json.loads(saved[number]) for number in range(len(saved))]
        fixed, states = entries[0]["fixed"], [SamplerState(**entry["place"]) for entry in entries]
        numbers = [number for state in states for number in asdict(state).values()]
        if len(entries) != fixed.pop(_ENTRIES) or not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError("not a position")
    except (AttributeError, LookupError, TypeError, ValueError):
        raise UserError("The checkpoint's data position is damaged. Resume from an earlier checkpoint.") from None
    return fixed, list(dict.fromkeys(states))  # earlier releases repeat entries; no two samplers share a state


@dataclass(frozen=True)
class Tokens:
    """In place of a batch size: as many rows as fit."""

    most: int


class BatchLoader[BatchT]:
    """Every iteration starts from the beginning, with workers of its own that end with it."""

    def __init__(
        self,
        jobs: RowJobs[BatchT],
        *,
        batch_size: int | Tokens,
        workers: int,
        repeat: bool,
        max_skipped: float | None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        if isinstance(batch_size, int) and batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {batch_size}.")
        self.skipped: Counter[str] = Counter()  #: by "reason/modality", in the latest iteration so far
        self.counts: Counter[str] = Counter()  #: the sum of the pieces' own `counts`, likewise
        self.samples = 0  #: read, likewise, skipped ones included
        self._jobs = jobs
        self._batch_size = batch_size
        self._workers = workers
        self._end = None if repeat else len(jobs.dataset)
        self._limit = None if max_skipped is None else partial(SkipLimit, max_skipped, len(jobs.dataset))
        self._rank = rank
        self._ranks = ranks
        self._skip_log = SkipLog()

    def __iter__(self) -> Iterator[BatchT]:
        with closing(self.with_origins()) as batches:
            yield from (batch for batch, _ in batches)

    def with_origins(self) -> Generator[tuple[BatchT, tuple[SampleOrigin, ...]]]:
        """Each batch, and where each of its pieces came from."""
        self.skipped, self.counts, self.samples = Counter(), Counter(), 0
        limit = self._limit() if self._limit else None
        with closing(Workers(self._jobs, self._workers)) as workers:
            sampler = Sampler(self._jobs, workers, stride=self._ranks, end=self._end, limit=self._limit)
            groups = self._groups(row for row, _ in sampler.rows(SamplerState(self._rank)))
            started = ((rows, workers.submit("build", rows, False)) for rows in groups)
            with closing(run_ahead(started, depth=2 * workers.count)) as ahead:
                for rows, wait in ahead:
                    built = wait()
                    skips = [skip for row in rows for skip in row.skips]
                    self.skipped += self._skip_log.count(skips + [skip for _, skip in built.outcomes if skip])
                    self.counts += count_in_pieces(rows)
                    self.samples += sum(row.samples for row in rows)
                    if limit:
                        for position, skip in built.outcomes:
                            limit.see(position, skip)
                    if built.batch is not None:
                        yield built.batch, built.origins

    def _groups(self, rows: Iterator[PlannedRow]) -> Iterator[Sequence[PlannedRow]]:
        if isinstance(self._batch_size, int):
            yield from itertools.batched(rows, self._batch_size)
            return
        group: list[PlannedRow] = []
        for row in rows:
            if group and sum(each.length for each in group) + row.length > self._batch_size.most:
                yield group
                group = []
            group.append(row)
        if group:
            yield group
