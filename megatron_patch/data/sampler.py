"""Plans the rows of each step, and hands them to the data-parallel ranks. No pixel is read.

Each of n samplers walks through every n-th position of the order, and groups the samples that it finds into rows. A
step takes an equal number of rows from each sampler that is still in the oldest unfinished pass, so no sample of a
pass comes before the last one of the pass before it.
"""

import itertools
import pickle
import random
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.data.packing import balance, even_runs, spread
from megatron_patch.data.rows import Drawn, Measured, Piece, PlannedRow, RowJobs
from megatron_patch.data.skips import SkipLimit
from megatron_patch.data.workers import Workers, keep_ahead, run_ahead
from megatron_patch.errors import UserError

_SAMPLES_PER_JOB = 16
#: Every rank passes one message for each rank, and gets the one that each rank had for it.
type Exchange = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True)
class SamplerState:
    """Where a sampler stands. Rows are made a window of samples at a time, and a resume makes that window again."""

    position: int  #: of the window's first sample
    rows_taken: int = 0
    checksum: int = 0  #: of the window's rows, to notice when they come out differently


@dataclass(frozen=True)
class Packing:
    window_tokens: int
    rows_per_step: int


@dataclass(frozen=True)
class Sampler:
    jobs: RowJobs[Any]
    workers: Workers
    stride: int = 1
    end: int | None = None  #: the position to stop at; None repeats for ever
    packing: Packing | None = None
    limit: Callable[[], SkipLimit] | None = None  #: makes one for each walk; None never stops

    def rows(self, start: SamplerState) -> Iterator[tuple[PlannedRow, SamplerState]]:
        """Each row with the state after it. A last row has no pieces if only skipped samples remain."""
        taken = start.rows_taken
        for window in self._windows(start.position):
            rows = self._group(window)
            layout = [[(drawn.position, piece.length) for drawn, piece in row.pieces] for row in rows]
            checksum = zlib.crc32(repr(layout).encode())
            if taken and checksum != start.checksum:
                raise UserError(
                    "The saved data position cannot be restored, because its samples now form other rows. Restore "
                    "data.seq_length, the packing keys and the pixel and frame budgets, or use a new run.dir."
                )
            for number, row in enumerate(rows[taken:], taken + 1):
                if number < len(rows):
                    yield row, SamplerState(window[0].drawn.position, number, checksum)
                else:
                    yield row, SamplerState(window[-1].drawn.position + self.stride)
            taken = 0

    def _windows(self, start: int) -> Iterator[list[Measured]]:
        """A window's pieces all belong to one pass, so that no row holds a sample twice.

        A full window waits for the next usable sample. If the pass has none, the skipped ones join it, and so the
        state after a pass's last row lies in the next pass.
        """
        size = len(self.jobs.dataset)
        limit = self.limit() if self.limit else None
        wanted = self.packing.window_tokens if self.packing else 1
        full: list[Measured] = []
        window: list[Measured] = []
        tokens = 0
        for sample in self._measured(start):
            position = sample.drawn.position
            if limit:
                limit.see(position, sample.skip)
            window.append(sample)
            tokens += sum(piece.length for piece in sample.pieces)
            if full and tokens:
                yield full
                full = []
            ends_pass = (position + self.stride) // size != position // size
            if ends_pass and (full or tokens):
                yield full + window
                full, window, tokens = [], [], 0
            elif tokens >= wanted:
                full, window, tokens = window, [], 0
        if full or window:
            yield full + window

    def _measured(self, start: int) -> Iterator[Measured]:
        positions = itertools.count(start, self.stride) if self.end is None else range(start, self.end, self.stride)
        chunks = itertools.batched(positions, _SAMPLES_PER_JOB if self.workers.count else 1)
        started = (self.workers.submit("measure", chunk) for chunk in chunks)
        for wait in keep_ahead(started, 2 * self.workers.count):
            yield from wait()

    def _group(self, window: list[Measured]) -> list[PlannedRow]:
        pieces = [piece for sample in window for piece in sample.numbered()]
        packs = self._pack(pieces, len(window), self.packing) if self.packing else [[piece] for piece in pieces]
        rows = [PlannedRow(pack) for pack in packs] or [PlannedRow([])]
        last_row_of = {drawn.position: row for row in rows for drawn, _ in row.pieces}
        for sample in window:
            row = last_row_of.get(sample.drawn.position, rows[0])
            row.samples += 1
            if sample.skip:
                row.skips.append(sample.skip)
        return rows

    def _pack(self, pieces: list[tuple[Drawn, Piece]], samples: int, packing: Packing) -> list[list[Any]]:
        by_identity = {id(piece): (drawn, piece) for drawn, piece in pieces}
        chosen = self.jobs.encoder.select_samples_to_pack([piece for _, piece in pieces])
        packs = [[by_identity[id(piece)] for piece in pack] for pack in chosen]
        if samples >= len(self.jobs.dataset):
            # Full packs of a tiny dataset would put several passes into one step.
            packs = spread(packs, packing.rows_per_step)
        if self.jobs.shuffle:
            random.Random(f"{self.jobs.seed}/packs/{pieces[0][0].position}").shuffle(packs)
        return packs


type Planned = Iterator[tuple[PlannedRow, SamplerState]]
_opened = itertools.count()  # reading ranks open their loaders in the same order, so they agree on the number


@dataclass(frozen=True)
class Planner:
    """With an `exchange`, each sampler runs on one rank, and the ranks swap costs and then rows.

    Without one, every rank runs all samplers.
    """

    sampler: Sampler
    rows_per_step: int
    fills_steps: bool  #: whether the last step of a pass is filled from the next
    rank: int
    ranks: int
    cost: Callable[[Any], float] | None
    balances: bool
    exchange: Exchange | None

    def steps(self, start: list[SamplerState], depth: int) -> Generator[tuple[list[PlannedRow], list[SamplerState]]]:
        """This rank's rows of each step, and each sampler's state after it. Threads plan `depth` steps ahead."""
        states, rows_ahead = list(start), depth * self.rows_per_step // len(start)
        with ExitStack() as threads:
            running = {}
            for number, state in enumerate(start):
                if self.exchange is None or number * self.ranks // len(start) == self.rank:
                    planned = run_ahead(self._with_costs(self.sampler.rows(state)), rows_ahead)
                    running[number] = threads.enter_context(closing(planned))
            while True:
                costs, held = self._take_step(running, states)
                yield self._own_rows(costs, held), list(states)

    def _with_costs(self, planned: Planned) -> Planned:
        for row, state in planned:
            row.cost = sum(self.cost(piece) for _, piece in row.pieces) if self.cost else 0.0
            yield row, state

    def _pass_of(self, state: SamplerState) -> int:
        return state.position // len(self.sampler.jobs.dataset)

    def _take_step(
        self, running: dict[int, Any], states: list[SamplerState]
    ) -> tuple[list[float], dict[int, PlannedRow]]:
        """The cost of each row of the step, and the rows that this rank planned, by number. It advances `states`."""
        costs: list[float] = []
        held: dict[int, PlannedRow] = {}
        first_pass = min(map(self._pass_of, states))
        while missing := self.rows_per_step - len(costs):
            oldest = min(map(self._pass_of, states))
            if oldest > first_pass and not self.fills_steps:
                break
            active = [number for number, state in enumerate(states) if self._pass_of(state) == oldest]
            quotas = dict(zip(active, map(len, even_runs(missing, len(active))), strict=True))
            try:
                taken = {n: self._take(running[n], states[n], quotas[n]) for n in quotas if n in running}
            except Exception as error:  # all ranks must stop at the same step
                self._from_all_ranks(str(error) if isinstance(error, UserError) else f"A loader failed: {error!r}")
                raise
            reports = self._from_all_ranks({n: ([row.cost for row in rows], at) for n, (rows, at) in taken.items()})
            for report in reports:
                if isinstance(report, str):
                    raise UserError(report)
                for number, (its_costs, state) in report.items():
                    if number in taken:
                        held |= enumerate(taken[number][0], len(costs))
                    costs += its_costs
                    states[number] = state
        return costs, held

    def _take(self, planned: Planned, state: SamplerState, most: int) -> tuple[list[PlannedRow], SamplerState]:
        """A sampler's next rows, as far as its pass goes."""
        rows: list[PlannedRow] = []
        this_pass = self._pass_of(state)
        while len(rows) < most and self._pass_of(state) == this_pass:
            row, state = next(planned)
            rows.append(row)
        return rows, state

    def _from_all_ranks(self, message: object) -> list[Any]:
        return self.exchange([message] * self.ranks) if self.exchange else [message]

    def _own_rows(self, costs: list[float], held: dict[int, PlannedRow]) -> list[PlannedRow]:
        bins = balance(costs, self.ranks) if self.balances else even_runs(len(costs), self.ranks)
        if self.exchange:
            messages = [{number: held[number] for number in numbers if number in held} for numbers in bins]
            held = {number: row for message in self.exchange(messages) for number, row in message.items()}
        return [held[number] for number in bins[self.rank]]


class GlooExchange:
    """Connections of its own, so it may be used from any one thread while the step runs its collectives.

    It is not a registered process group: every rank would have to take part in making one, and only some read data.
    """

    def __init__(self, store: dist.Store, rank: int, ranks: int, timeout: timedelta) -> None:
        self._arguments = (store, rank, ranks, timeout)

    def __call__(self, messages: Sequence[Any]) -> list[Any]:
        """Sends one message to each rank, and returns one from each."""
        parts = [pickle.dumps(message, protocol=5) for message in messages]
        sent = [len(part) for part in parts]
        single = [1] * len(parts)
        received = self._all_to_all(torch.tensor(sent), single, single).tolist()
        content = self._all_to_all(torch.frombuffer(bytearray().join(parts), dtype=torch.uint8), sent, received)
        return [pickle.loads(part.numpy().data) for part in content.split(received)]

    @cached_property
    def _gloo(self) -> Any:
        return dist.ProcessGroupGloo(*self._arguments)

    def _all_to_all(self, values: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        result = values.new_empty(sum(received))
        self._gloo.alltoall_base(result, values, received, sent).wait()
        return result


def between_loaders(rank: int, ranks: int, timeout_minutes: int) -> GlooExchange | None:
    """None outside a distributed run, and for a loader that is alone. It connects when it is first used."""
    if dist.group.WORLD is None or ranks == 1:
        return None
    store = dist.PrefixStore(f"loaders/{next(_opened)}", dist.group.WORLD.get_group_store())
    return GlooExchange(store, rank, ranks, timedelta(minutes=timeout_minutes))
