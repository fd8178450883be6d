"""The training loader: the same global batches in any layout, and a saved position that any layout can resume.

The rows of a global batch are dealt out in runs of equal length: to the data-parallel ranks, to the streams, and to the
cursors that plan them. Planning reads no pixels, so neighbouring streams share a cursor; a rank runs every cursor that
plans one of its rows. With one cursor, order and passes are exact over the whole run. Balancing then deals the planned
rows again by cost, which changes who decodes and trains on a row, and nothing that is saved.
"""

import itertools
import json
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.data.balance import Dealer, Exchange
from megatron_patch.data.cursor import Cursor, Packing, Place
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.rows import Built, Row, RowEncoder, RowJobs, count_in_pieces
from megatron_patch.data.skips import SkipLimit, SkipLog
from megatron_patch.data.workers import Workers, keep_ahead, run_ahead
from megatron_patch.errors import UserError

STATE_VERSION = 1

#: More cursors mean less planning per rank, but they reach the end of a pass at slightly different steps.
MIN_ROWS_PER_CURSOR = 16
MIN_SAMPLES_PER_CURSOR = 4096


@dataclass(frozen=True)
class Step[BatchT]:
    """One rank's share of a global batch. The counts add up over the data-parallel ranks."""

    batches: list[BatchT]
    samples: int  #: of the dataset that this step finishes, skipped ones included, so that a pass adds up to its size
    skipped: dict[str, int]  #: by "reason/modality"
    shrunk: int = 0  #: samples whose media were made smaller to fit a row
    cost: float = 0.0  #: estimated for this rank's rows; 0 if the loader was given no estimate
    counts: dict[str, int] = field(default_factory=dict)  #: the sum of the pieces' own `counts`


@dataclass(frozen=True)
class _StartedStep[BatchT]:
    rows: list[Row]
    batches: list[Callable[[], Built[BatchT]]]
    places: dict[int, Place]  #: of each cursor, after this step


def _count_streams(config: DataConfig, global_batch_size: int, micro_batch_size: int, dp_size: int) -> int:
    if min(global_batch_size, micro_batch_size) < 1 or global_batch_size % (micro_batch_size * dp_size):
        raise UserError(
            f"train.global_batch_size={global_batch_size} must be a positive multiple of "
            f"train.micro_batch_size={micro_batch_size} times the {dp_size} data-parallel ranks."
        )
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
        *,
        global_batch_size: int,
        micro_batch_size: int,
        dp_rank: int,
        dp_size: int,
        seed: int,
        cost: Callable[[Any], float] | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        """`cost` estimates the work of one of the encoder's pieces, and balancing needs it.

        With an `exchange`, the ranks share out the planning, and all must call `next_step` equally often. Without one,
        each plans the whole of a balanced step by itself. The steps are the same either way.
        """
        self.streams = _count_streams(config, global_batch_size, micro_batch_size, dp_size)
        self.samples_per_pass = len(dataset)
        self.fingerprint = dataset.fingerprint()
        cursors = _count_cursors(config, self.streams, global_batch_size, len(dataset))
        self._fixed = {
            "the loader's format": STATE_VERSION,
            "the dataset's fingerprint": self.fingerprint,
            "the seed": seed,
            "data.shuffle": config.shuffle,
            "train.global_batch_size": global_batch_size,
            "data.streams": self.streams,
        }
        self._micro_batch_size = micro_batch_size
        self._rows_per_cursor = global_batch_size // cursors
        self._streams_per_cursor = self.streams // cursors
        self._cost = cost
        # A single cursor plans every row on every rank anyway, which leaves nothing to exchange.
        exchange = exchange if cursors > 1 and dp_size > 1 else None
        self._dealer = Dealer(dp_rank, dp_size, micro_batch_size, exchange) if cost and config.balance else None
        share = range(dp_rank * global_batch_size // dp_size, (dp_rank + 1) * global_batch_size // dp_size)
        self._planned_rows = range(global_batch_size) if self._dealer and not exchange else share
        self._own_streams = range(dp_rank * self.streams // dp_size, (dp_rank + 1) * self.streams // dp_size)
        self._places = {cursor: Place(cursor) for cursor in (n // self._rows_per_cursor for n in self._planned_rows)}

        jobs = RowJobs(dataset, encoder, seed=seed, shuffle=config.shuffle)
        window_tokens = max(config.packing_buffer, self._rows_per_cursor) * config.seq_length
        packing = Packing(window_tokens, self._rows_per_cursor) if config.packing else None
        self._workers = Workers(jobs, config.workers)
        self._cursor = Cursor(jobs, self._workers, stride=cursors, packing=packing, max_skipped=config.max_skipped)
        self._depth = min(config.workers, 2)  # steps that are being decoded, and as many again being planned
        self._steps: Generator[_StartedStep[BatchT]] | None = None
        self._decode_limit = SkipLimit(config.max_skipped, len(dataset))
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
        )

    def state_dict(self) -> dict[int, bytes]:
        """JSON for each of this rank's streams, as of the last step handed out."""
        return {
            stream: json.dumps(
                {"fixed": self._fixed, "place": asdict(self._places[stream // self._streams_per_cursor])}
            ).encode()
            for stream in self._own_streams
        }

    def load_state_dict(self, all_streams: Mapping[int, bytes]) -> None:
        try:
            states = {stream: json.loads(state) for stream, state in all_streams.items()}
            self._check_unchanged(states[0]["fixed"])
            places = [Place(**states[stream]["place"]) for stream in range(self.streams)]
            if not all(type(number) is int and number >= 0 for place in places for number in asdict(place).values()):
                raise ValueError("not a position")
        except (KeyError, TypeError, ValueError):
            raise UserError("The checkpoint's data position is damaged. Resume from an earlier checkpoint.") from None
        self._drop_read_ahead()
        self._places = {cursor: places[cursor * self._streams_per_cursor] for cursor in self._places}

    def close(self) -> None:
        self._drop_read_ahead()
        self._workers.close()

    def _check_unchanged(self, saved: dict[str, Any]) -> None:
        for name, value in self._fixed.items():
            if saved[name] != value:
                raise UserError(
                    f"The saved data position cannot be restored, because {name} was {saved[name]} and is now {value}. "
                    "Change it back, or use a new run.dir."
                )

    def _drop_read_ahead(self) -> None:
        if self._steps is not None:
            self._steps.close()
        self._steps = None

    def _start_steps(self, start: dict[int, Place]) -> Iterator[_StartedStep[BatchT]]:
        dealer, size = self._dealer, self._micro_batch_size
        with closing(run_ahead(self._plan_steps(start), self._depth)) as plans:
            while True:
                try:
                    rows, places = next(plans)
                except Exception as error:
                    if dealer:
                        dealer.withdraw(error)
                    raise
                groups = dealer.micro_batches(rows) if dealer else list(map(list, itertools.batched(rows, size)))
                batches = [self._workers.submit("build", group, True) for group in groups]
                yield _StartedStep([row for group in groups for row in group], batches, places)

    def _plan_steps(self, start: dict[int, Place]) -> Iterator[tuple[list[Row], dict[int, Place]]]:
        cursors = {cursor: self._cursor.rows(place) for cursor, place in start.items()}
        while True:
            rows, places = [], {}
            for cursor, planned in cursors.items():
                for number in range(cursor * self._rows_per_cursor, (cursor + 1) * self._rows_per_cursor):
                    row, places[cursor] = next(planned)
                    if number in self._planned_rows:
                        row.cost = sum(self._cost(piece) for _, piece in row.pieces) if self._cost else 0.0
                        rows.append(row)
            yield rows, places
