"""Annotation files to an Energon dataset that appears whole or not at all."""

import itertools
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import get_args

from megatron_patch.data.record import RegionTask
from megatron_patch.data.shards.energon_index import EnergonIndex
from megatron_patch.data.shards.format import SPLITS, write_marker
from megatron_patch.data.shards.pool import WorkerDied, available_cores, run_in_order
from megatron_patch.data.shards.progress import show_progress
from megatron_patch.data.shards.report import REJECTED_NAME, ShardReport, is_failed_run
from megatron_patch.data.shards.samples import SampleMaker, Task
from megatron_patch.data.shards.split import Splitter
from megatron_patch.data.shards.tars import SplitWriter
from megatron_patch.data.sources.inputs import open_sources
from megatron_patch.data.sources.media_files import MediaFinder
from megatron_patch.data.sources.row import Source
from megatron_patch.errors import UserError
from megatron_patch.files import require_free, staged_folder

__all__ = ["ShardReport", "write_dataset"]


def write_dataset(
    inputs: Sequence[Path],
    out: Path,
    *,
    val_fraction: float = 0.0,
    media_roots: Sequence[Path] = (),
    max_rejected: float = 0.05,
    workers: int | None = None,
    progress: bool = True,
    split: str | None = None,
    as_regions: bool = False,
    region_task: RegionTask | None = None,
) -> ShardReport:
    """Shards the inputs' rows in order. `workers` defaults to one for each core; 0 works in this process.

    `split` and `region_task` replace what the inputs say. `as_regions` writes captions as regions of the whole image.
    If more than the share `max_rejected` of the rows is rejected, this fails, and `out` holds only their list.
    """
    workers = available_cores() if workers is None else workers
    _check_options(val_fraction, media_roots, max_rejected, workers)
    for option, value, choices in (("--split", split, SPLITS), ("--task", region_task, get_args(RegionTask))):
        if value is not None and value not in choices:
            raise UserError(f"{option} {value} is not available. Choose from {', '.join(choices)}.")
    if val_fraction and split not in (None, "train"):
        raise UserError(f"--val-fraction holds out training rows, and --split {split} leaves none. Remove one.")
    try:
        retry = is_failed_run(out)
        if not retry:
            require_free(out)
        if out.is_mount():
            raise UserError(f"{out} is a mount point, which cannot be replaced at once. Name a folder inside it.")
        sources = open_sources(inputs, media_roots, as_regions)
        finders = [(source.path, MediaFinder(source, media_roots, len(sources) > 1)) for source in sources]
        if retry:
            (out / REJECTED_NAME).unlink()
        with staged_folder(out) as staging:
            run = _Run(
                sources, SampleMaker(finders, as_regions, region_task), Splitter(sources, val_fraction, split), staging
            )
            with closing(run):
                run.write_rows(workers, progress)
                report = run.report
                if region_task and report.written and not report.regions:
                    raise UserError("--task is for regions, and the inputs have none. For captions, add --as regions.")
                usable = report.written > 0 and report.rejected / report.read <= max_rejected
                if usable:
                    run.finish()
            if not usable:
                _keep_only_rejections(staging)
    except (OSError, sqlite3.OperationalError) as error:
        raise UserError(
            f"Cannot make {out}: {error}. No dataset was written. Check the free space and the permissions."
        ) from None
    except MemoryError:
        raise UserError(f"Cannot make {out}: out of memory. No dataset was written. Allow more memory.") from None
    if not usable:
        raise _too_many_rejected(report, out, max_rejected)
    return report


class _Run:
    def __init__(self, sources: Sequence[Source], make: SampleMaker, splitter: Splitter, root: Path) -> None:
        self._sources, self._make, self._splitter, self._root = sources, make, splitter, root
        self._format_version = 1
        self._index = EnergonIndex(root)
        self._writers = {split: SplitWriter(root, split, self._index.add_shard) for split in SPLITS}
        self.report = ShardReport()

    def write_rows(self, workers: int, progress: bool) -> None:
        sizes = [source.path.stat().st_size + 1 for source in self._sources]
        starts = [0, *itertools.accumulate(sizes)]
        with (
            (self._root / REJECTED_NAME).open("w", encoding="utf-8", errors="backslashreplace") as log,
            show_progress(self.report, progress) as update,
            closing(run_in_order(self._make, self._tasks(), workers)) as outcomes,
        ):
            try:
                for task, outcome in outcomes:
                    if outcome.error:
                        self.report.count_rejected(self._sources[task.source].path, task, outcome, log)
                    else:
                        writer = self._writers[self._splitter.place(task, outcome)]
                        for sample in outcome.samples:
                            writer.add(sample)
                        self.report.count_written(outcome)
                        self._format_version = max(self._format_version, outcome.format_version)
                    update((starts[task.source] + task.row.progress * sizes[task.source]) / starts[-1])
            except WorkerDied as death:
                task = death.batch[0]
                raise UserError(
                    f"A worker died at or soon after row {task.number} of {self._sources[task.source].path}, "
                    "out of memory or in a decoder. No dataset was written. Try fewer --workers, or check those rows."
                ) from None

    def finish(self) -> None:
        for writer in self._writers.values():
            writer.finish_shard()
        samples = {split: writer.samples for split, writer in self._writers.items()}
        self.report.train, self.report.val, self.report.test = (samples[split] for split in SPLITS)
        self.report.parts = self._splitter.parts()
        self._index.finish({split: writer.shards for split, writer in self._writers.items()})
        write_marker(self._root, self._format_version, samples, self.report.parts)

    def close(self) -> None:
        with ExitStack() as stack:  # on a full disk, closing one may fail too
            stack.callback(self._index.close)
            for writer in self._writers.values():
                stack.callback(writer.close)

    def _tasks(self) -> Iterator[Task]:
        for index, source in enumerate(self._sources):
            number = 0
            for number, row in enumerate(source.rows, 1):
                self.report.read += 1
                yield Task(index, number, row)
            self.report.changes.update(source.left_out)
            if number == 0:
                why = "".join(f" ({what}: {count})" for what, count in source.left_out.items())
                raise UserError(f"{source.path} is empty: it holds no rows{why}. Give a file with at least one.")


def _check_options(val_fraction: float, media_roots: Sequence[Path], max_rejected: float, workers: int) -> None:
    if not 0 <= val_fraction < 1:
        raise UserError(f"The validation fraction must be at least 0 and below 1, not {val_fraction}.")
    if not 0 <= max_rejected <= 1:
        raise UserError(f"--max-rejected is a share from 0 to 1, such as 0.05, not {max_rejected}.")
    if workers < 0:
        raise UserError(f"--workers must be 0 or more, not {workers}.")
    for root in media_roots:
        if not root.is_dir():
            raise UserError(f"The media root {root} is not a folder. Give the folder that the rows' paths start from.")


def _keep_only_rejections(root: Path) -> None:
    for path in sorted(root.rglob("*"), reverse=True):  # a folder's files come before the folder
        if path.is_dir():
            path.rmdir()
        elif path.name != REJECTED_NAME:
            path.unlink()


def _too_many_rejected(report: ShardReport, out: Path, max_rejected: float) -> UserError:
    cause, count = report.causes.most_common(1)[0]
    verdict, remedy = "No row is usable", "Correct them"
    if report.written:
        verdict = f"{report.rejected / report.read:.1%} of the rows were rejected, over the limit of {max_rejected:.1%}"
        remedy = "Correct them, or raise the limit with `shard --max-rejected`"
    return UserError(
        f"{verdict}, so no dataset was kept. {report.row_counts()}\n"
        f"{out / REJECTED_NAME} lists the rejected rows. {remedy}, and run again.\n"
        f"The commonest cause is {cause} ({count}). {report.examples[cause]}"
    )
