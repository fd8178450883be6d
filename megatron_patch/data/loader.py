"""The training loader: the same global batches in any layout, and a saved position that any layout can resume.

The position is saved per stream, and neighbouring streams share a cursor. Who decodes and trains on a row changes
nothing that is saved.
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
from megatron_patch.data.packing import best_fit_packs, deal
from megatron_patch.data.rows import Built, Row, RowEncoder, RowJobs, count_in_pieces
from megatron_patch.data.sampler import Cursor, Exchange, Packing, Place, Planner
from megatron_patch.data.skips import MIN_SAMPLES_JUDGED, SkipLimit, SkipLog
from megatron_patch.data.workers import Workers, keep_ahead, run_ahead
from megatron_patch.errors import UserError

STATE_VERSION = 1

#: More cursors mean less planning per rank, and more half-used packing buffers.
MIN_ROWS_PER_CURSOR = 16
MIN_SAMPLES_PER_CURSOR = 4096
_ORDER = ("the dataset's fingerprint", "the seed", "data.shuffle")  #: what gives a position its meaning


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


@dataclass(frozen=True)
class _StartedStep[BatchT]:
    rows: list[Row]
    batches: list[Callable[[], Built[BatchT]]]
    places: list[Place]  #: of each cursor, after this step


def _count_streams(config: DataConfig, global_batch_size: int, dp_size: int) -> int:
    streams = config.streams or global_batch_size
    if streams % dp_size:
        raise UserError(f"data.streams={streams} must be a multiple of the {dp_size} data-parallel ranks.")
    if global_batch_size % streams:
        raise UserError(f"data.streams={streams} must divide train.global_batch_size={global_batch_size}.")
    return streams


def _count_cursors(config: DataConfig, streams: int, global_batch_size: int, samples: int) -> int:
    if not config.shuffle:
        return 1
    most = max(1, min(global_batch_size // MIN_ROWS_PER_CURSOR, samples // MIN_SAMPLES_PER_CURSOR))
    return max(count for count in range(1, most + 1) if streams % count == 0)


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
        batch_size, self.samples_per_pass = train.global_batch_size, len(dataset)
        self.streams = _count_streams(config, batch_size, dp_size)
        self._fixed = {
            "the loader's format": STATE_VERSION,
            **dict(zip(_ORDER, (dataset.fingerprint(), train.seed, config.shuffle), strict=True)),
            "train.global_batch_size": batch_size,
            "data.streams": self.streams,
        }
        cursors = _count_cursors(config, self.streams, batch_size, len(dataset))
        self._places = [Place(cursor) for cursor in range(cursors)]
        self._own_streams = range(dp_rank * self.streams // dp_size, (dp_rank + 1) * self.streams // dp_size)
        self._micro_batch_size, self._seq_length = train.micro_batch_size, config.seq_length

        jobs = RowJobs(dataset, encoder, seed=train.seed, shuffle=config.shuffle)
        self.workers = Workers(jobs, config.workers, timeout_seconds)
        limit = partial(SkipLimit, config.max_skipped, len(dataset), min(MIN_SAMPLES_JUDGED, len(dataset)))
        window_tokens = max(config.packing_buffer, batch_size // cursors) * config.seq_length
        packing = Packing(window_tokens, batch_size // cursors) if config.packing else None
        self._planner = Planner(
            Cursor(jobs, self.workers, stride=cursors, packing=packing, limit=limit),
            rows_per_step=batch_size,
            fills_steps=train.fills_steps,
            rank=dp_rank,
            ranks=dp_size,
            cost=cost,
            balance=bool(cost and config.balance),
            exchange=exchange if cursors > 1 and dp_size > 1 else None,  # one cursor cannot be shared out
        )
        self._depth = min(config.workers, 2)  # steps that are being decoded, and as many again being planned
        self._steps: Generator[_StartedStep[BatchT]] | None = None
        self._decode_limit = limit()
        self._skip_log = SkipLog()

    def next_step(self) -> Step[BatchT]:
        if self._steps is None:
            self._steps = keep_ahead(self._start_steps(self._places), self._depth)
        try:
            started = next(self._steps)
            built = [wait() for wait in started.batches]
            skips = [skip for row in started.rows for skip in row.skips]
            for position, skip in itertools.chain.from_iterable(each.outcomes for each in built):
                self._decode_limit.see(position, skip)
                skips += [skip] if skip else []
        except BaseException:
            self._drop_read_ahead()  # a second call meets the same step, not the one after it
            raise
        self._places = started.places
        return Step(
            batches=[each.batch for each in built if each.batch is not None],
            samples=sum(row.samples for row in started.rows),
            skipped=dict(self._skip_log.count(skips)),
            shrunk=sum(piece.shrunk for row in started.rows for _, piece in row.pieces),
            cost=sum(row.cost for row in started.rows),
            counts=dict(count_in_pieces(started.rows)),
            rows=len(started.rows),
        )

    def state_dict(self) -> dict[int, bytes]:
        """JSON for each of this rank's streams, as of the last step handed out."""
        places = {stream: self._places[stream * len(self._places) // self.streams] for stream in self._own_streams}
        return {n: json.dumps({"fixed": self._fixed, "place": asdict(at)}).encode() for n, at in places.items()}

    def load_state_dict(self, all_streams: Mapping[int, bytes]) -> None:
        fixed, places = _read_state(all_streams)
        for name, value in self._fixed.items():
            if fixed.get(name) != value:
                raise UserError(
                    f"The saved data position cannot be restored, because {name} was {fixed.get(name)} and is now "
                    f"{value}. Change it back, or branch off with run.from and a new run.dir."
                )
        self._drop_read_ahead()
        self._places = places

    def follow(self, all_streams: Mapping[int, bytes], same_rows: bool) -> int | None:
        """Goes on from a position that was saved under other keys, as nearly as it can without passing a sample over.

        Returns how many samples lie before its new position, or None if that is exactly the saved one.
        """
        fixed, places = _read_state(all_streams)
        if fixed == self._fixed and same_rows:
            self._places = places
            return None
        if any(fixed.get(name) != self._fixed[name] for name in _ORDER):
            return 0
        cursors, positions = len(self._places), [place.position for place in places]
        if len(places) != cursors:
            positions = [min(positions) + (cursor - min(positions)) % cursors for cursor in range(cursors)]
        self._places = list(map(Place, positions))
        return sum(position // cursors for position in positions)

    def close(self) -> None:
        self._drop_read_ahead()
        self.workers.close()

    def _drop_read_ahead(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps = None

    def _start_steps(self, start: list[Place]) -> Iterator[_StartedStep[BatchT]]:
        with closing(self._planner.steps(start, self._depth)) as plans:
            for rows, places in plans:
                groups = [[rows[number] for number in hand] for hand in self._micro_batches(rows) if hand]
                yield _StartedStep(rows, [self.workers.submit("build", group, True) for group in groups], places)

    def _micro_batches(self, rows: list[Row]) -> list[list[int]]:
        if (size := self._micro_batch_size) is None:
            return best_fit_packs([row.length for row in rows], self._seq_length)
        if self._planner.balance:
            return deal([row.cost for row in rows], math.ceil(len(rows) / size))
        return list(map(list, itertools.batched(range(len(rows)), size)))


def _read_state(all_streams: Mapping[int, bytes]) -> tuple[dict[str, Any], list[Place]]:
    """What was fixed when it was saved, and each cursor's place."""
    try:
        states = [json.loads(all_streams[stream]) for stream in range(len(all_streams))]
        fixed, places = states[0]["fixed"], [Place(**state["place"]) for state in states]
        numbers = [number for place in places for number in asdict(place).values()]
        if len(states) != fixed["data.streams"] or not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError("not a position")
    except (LookupError, TypeError, ValueError):
        raise UserError("The checkpoint's data position is damaged. Resume from an earlier checkpoint.") from None
    return fixed, list(dict.fromkeys(places))  # no two cursors share a position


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
        self.skipped, self.counts, self.samples = Counter(), Counter(), 0
        limit = self._limit() if self._limit else None
        with closing(Workers(self._jobs, self._workers)) as workers:
            cursor = Cursor(self._jobs, workers, stride=self._ranks, end=self._end, limit=self._limit)
            groups = self._groups(row for row, _ in cursor.rows(Place(self._rank)))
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
                        yield built.batch

    def _groups(self, rows: Iterator[Row]) -> Iterator[Sequence[Row]]:
        if isinstance(self._batch_size, int):
            yield from itertools.batched(rows, self._batch_size)
            return
        group: list[Row] = []
        for row in rows:
            if group and sum(each.length for each in group) + row.length > self._batch_size.most:
                yield group
                group = []
            group.append(row)
        if group:
            yield group
