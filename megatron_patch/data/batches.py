"""Plain iteration over a dataset, one sample to a row: for validation, and for users' own loops."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from megatron_patch.data.cursor import Cursor, Place
from megatron_patch.data.rows import RowJobs, count_in_pieces
from megatron_patch.data.skips import SkipLimit, SkipLog
from megatron_patch.data.workers import Workers, run_ahead
from megatron_patch.errors import UserError


class BatchLoader[BatchT]:
    """Every iteration starts from the beginning, with workers of its own that end with it."""

    def __init__(
        self,
        jobs: RowJobs[BatchT],
        *,
        batch_size: int,
        workers: int,
        repeat: bool,
        max_skipped: float | None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        if batch_size < 1:
            raise UserError(f"The batch size must be at least 1, not {batch_size}.")
        self.skipped: Counter[str] = Counter()  #: by "reason/modality", in the latest iteration so far
        self.counts: Counter[str] = Counter()  #: the sum of the pieces' own `counts`, likewise
        self._jobs = jobs
        self._batch_size = batch_size
        self._workers = workers
        self._end = None if repeat else len(jobs.dataset)
        self._max_skipped = max_skipped
        self._rank = rank
        self._ranks = ranks
        self._skip_log = SkipLog()

    def __iter__(self) -> Iterator[BatchT]:
        self.skipped, self.counts = Counter(), Counter()
        limit = None if self._max_skipped is None else SkipLimit(self._max_skipped, len(self._jobs.dataset))
        with closing(Workers(self._jobs, self._workers)) as workers:
            cursor = Cursor(self._jobs, workers, stride=self._ranks, end=self._end, max_skipped=self._max_skipped)
            groups = itertools.batched((row for row, _ in cursor.rows(Place(self._rank))), self._batch_size)
            started = ((rows, workers.submit("build", rows, False)) for rows in groups)
            with closing(run_ahead(started, depth=2 * workers.count)) as ahead:
                for rows, wait in ahead:
                    built = wait()
                    skips = [skip for row in rows for skip in row.skips]
                    self.skipped += self._skip_log.count(skips + [skip for _, skip in built.outcomes if skip])
                    self.counts += count_in_pieces(rows)
                    if limit:
                        for position, skip in built.outcomes:
                            limit.see(position, skip)
                    if built.batch is not None:
                        yield built.batch
