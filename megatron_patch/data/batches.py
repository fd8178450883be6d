"""Plain iteration over a dataset, one sample to a row: for validation, and for users' own loops."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from megatron_patch.data.cursor import Cursor, Place
from megatron_patch.data.rows import Row, RowJobs, count_in_pieces
from megatron_patch.data.skips import SkipLimit, SkipLog
from megatron_patch.data.workers import Workers, run_ahead
from megatron_patch.errors import UserError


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
