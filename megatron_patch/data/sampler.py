"""Walks through every n-th position of the order and groups what it finds into rows."""

import itertools
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from megatron_patch.data.packing import spread
from megatron_patch.data.rows import Drawn, Measured, Piece, Row, RowJobs
from megatron_patch.data.skips import SkipLimit
from megatron_patch.data.workers import Workers
from megatron_patch.errors import UserError

_SAMPLES_PER_JOB = 16


@dataclass(frozen=True)
class Place:
    """Where a cursor stands. Rows are made a window of samples at a time, and a resume makes that window again."""

    position: int  #: of the window's first sample
    rows_taken: int = 0
    checksum: int = 0  #: of the window's rows, to notice when they come out differently


@dataclass(frozen=True)
class Packing:
    window_tokens: int
    rows_per_step: int


@dataclass(frozen=True)
class Cursor:
    jobs: RowJobs[Any]
    workers: Workers
    stride: int = 1
    end: int | None = None  #: the position to stop at; None repeats for ever
    packing: Packing | None = None
    limit: Callable[[], SkipLimit] | None = None  #: makes one for each walk; None never stops

    def rows(self, start: Place) -> Iterator[tuple[Row, Place]]:
        """Each row with the place after it. A last row has no pieces if only skipped samples remain."""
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
                    yield row, Place(window[0].drawn.position, number, checksum)
                else:
                    yield row, Place(window[-1].drawn.position + self.stride)
            taken = 0

    def _windows(self, start: int) -> Iterator[list[Measured]]:
        """A window's pieces all belong to one pass, so that no row holds a sample twice.

        A full window waits for the next usable sample. If the pass has none, the skipped ones join it, and so the
        place after a pass's last row lies in the next pass.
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
        started: deque[Callable[[], list[Measured]]] = deque()
        for chunk in itertools.batched(positions, _SAMPLES_PER_JOB if self.workers.count else 1):
            started.append(self.workers.submit("measure", chunk))
            if len(started) > 2 * self.workers.count:
                yield from started.popleft()()
        for result in started:
            yield from result()

    def _group(self, window: list[Measured]) -> list[Row]:
        pieces = [(sample.drawn, piece) for sample in window for piece in sample.pieces]
        packs = self._pack(pieces, len(window), self.packing) if self.packing else [[piece] for piece in pieces]
        rows = [Row(pack) for pack in packs] or [Row([])]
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
