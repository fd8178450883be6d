"""Annotation files to an Energon dataset that appears whole or not at all."""

import itertools
import json
import pickle
import shutil
import sqlite3
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from megatron_patch.data.finding.address import Address
from megatron_patch.data.finding.opening import OTHER_SPLITS, open_sources
from megatron_patch.data.shards.format import MEDIA_LIST, REJECTED_NAME, SPLITS, SplitPart, write_marker
from megatron_patch.data.shards.report import ShardReport, is_failed_run
from megatron_patch.data.shards.samples import Outcome, SampleMaker, ShardJob
from megatron_patch.data.shards.split import Holdout, Overlap
from megatron_patch.data.shards.tars import EnergonIndex, SplitWriter, TarSample
from megatron_patch.data.sources.reading import AS_THEY_ARE, Reading
from megatron_patch.data.sources.row import Source, Stated
from megatron_patch.data.workers import WorkerDied, Workers, available_cores
from megatron_patch.errors import UserError
from megatron_patch.files import require_free, staged_folder
from megatron_patch.registry import PAYLOADS
from megatron_patch.runtime.progress import show_progress

_BATCH_SECONDS = 0.2  # a text row takes microseconds and a video seconds, so a worker's batches are sized by time
_BATCH_ROWS = 512
_BATCH_BYTES = 2 * 2**20
_PENDING_BYTES = 128 * 2**20
DRAWN = Stated("val", "by the validation fraction")


def write_dataset(
    inputs: Sequence[str | Path | Address],
    out: Path,
    *,
    val_fraction: float = 0.0,
    reading: Reading = AS_THEY_ARE,
    max_rejected: float = 0.05,
    workers: int | None = None,
    progress: bool = True,
    split: str | None = None,
    as_kind: str | None = None,
    payload_task: str | None = None,
    split_by_row: bool = False,
    stated_splits: bool = True,
    distinct_names: bool = True,
    lists_media: bool = False,
    keeps_rejections: bool = True,
) -> ShardReport:
    """Shards the inputs' rows in order. `workers` defaults to one for each core; 0 works in this process.

    `split` and `payload_task` replace what the inputs say. `as_kind` converts rows to that kind of record.
    If more than the share `max_rejected` of the rows is rejected, this fails, and `out` holds only their list,
    or nothing without `keeps_rejections`. `lists_media` notes the files that the media came from.
    `split_by_row` holds out rows whatever their media, without `stated_splits` only a task's own rows choose their
    split, and without `distinct_names` files may share a name; runs of early releases began that way.
    """
    workers = available_cores() if workers is None else workers
    _check_options(val_fraction, max_rejected, workers)
    tasks = {task: kind for kind, payload in PAYLOADS.items() for task in payload.tasks}
    chosen = (("--split", split, SPLITS), ("--as", as_kind, PAYLOADS), ("--task", payload_task, tasks))
    for option, value, choices in chosen:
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
        sources = open_sources(inputs, reading, as_kind)
        if split or not stated_splits:
            sources = [replace(source, split=None, used_as=split) for source in sources]
        if not distinct_names:
            sources = [replace(source, longer_name=None) for source in sources]
        maker = SampleMaker(sources, reading, as_kind=as_kind, payload_task=payload_task, needs_split=True)
        if retry:
            if any(map((out / REJECTED_NAME).samefile, (source.path for source in sources))):
                raise UserError(f"{out / REJECTED_NAME} is an input, and would be replaced. Choose another --out.")
            (out / REJECTED_NAME).unlink()
        with staged_folder(out) as staging:
            run = _Run(sources, staging, stated_splits)
            with closing(run), closing(run.read_rows(maker, workers, progress, lists_media)) as rows:
                if val_fraction:
                    run.write_holding_out(rows, val_fraction, split_by_row)
                else:
                    run.write(rows)
                report = run.report
                if payload_task and report.written and not report.payloads[kind := tasks[payload_task]]:
                    raise UserError(f"--task is for {kind}, and the inputs have none. For captions, add --as {kind}.")
                usable = report.written > 0 and report.share_rejected <= max_rejected
                if usable:
                    run.finish()
            if not usable and not keeps_rejections:
                raise _too_many_rejected(report, "`megatron-patch shard`", max_rejected)
            if not usable:
                _keep_only_rejections(staging)
    except (OSError, sqlite3.OperationalError) as error:
        raise UserError(
            f"Cannot make {out}: {error}. No dataset was written. Check the free space and the permissions."
        ) from None
    except MemoryError:
        raise UserError(f"Cannot make {out}: out of memory. No dataset was written. Allow more memory.") from None
    if not usable:
        raise _too_many_rejected(report, str(out / REJECTED_NAME), max_rejected)
    return report


class _Placed(NamedTuple):
    split: Stated
    source: int
    part: str | None
    samples: Sequence[TarSample]
    content: bytes
    digests: Sequence[bytes]
    kind: str
    number: int


class _Run:
    def __init__(self, sources: Sequence[Source], root: Path, stated_splits: bool) -> None:
        self._sources, self._root, self._stated_splits = sources, root, stated_splits
        self._index = EnergonIndex(root)
        self._writers = {split: SplitWriter(root, split, self._index.add_shard) for split in SPLITS}
        self._parts: dict[str, dict[tuple[int, str | None], SplitPart]] = defaultdict(dict)
        self._names, self._overlap, self._format_version = [source.name for source in sources], Overlap(), 0
        self._kinds: dict[str, dict[str, str]] = defaultdict(dict)
        self.report = ShardReport()

    def read_rows(
        self, make: SampleMaker, workers: int, progress: bool, lists_media: bool
    ) -> Generator[tuple[ShardJob, Outcome]]:
        """Those that are not rejected."""
        sizes = [source.path.stat().st_size + 1 for source in self._sources]
        starts = [0, *itertools.accumulate(sizes)]
        with (
            (self._root / REJECTED_NAME).open("w", encoding="utf-8", errors="backslashreplace") as log,
            (self._root / MEDIA_LIST).open("w") if lists_media else nullcontext() as listing,
            show_progress(self.report.so_far, progress) as update,
            closing(Workers(make, workers, arena=False)) as pool,
        ):
            for job, outcome in self._outcomes(make, pool):
                if outcome.error:
                    self.report.count_rejected(self._sources[job.source].path, job, outcome, log)
                else:
                    yield job, outcome
                    self._format_version = max(self._format_version, outcome.format_version)
                    if listing:
                        listing.writelines(json.dumps([*file, digest.hex()]) + "\n" for file, digest in outcome.files)
                    self.report.count_written(outcome)
                update((starts[job.source] + job.row.progress * sizes[job.source]) / starts[-1])

    def _outcomes(self, make: SampleMaker, pool: Workers) -> Iterator[tuple[ShardJob, Outcome]]:
        """In the order of the input, and with bounded memory."""
        jobs = self._jobs()
        if pool.count == 0:
            yield from ((job, make(job)) for job in jobs)
            return
        pending: deque[tuple[list[ShardJob], int, Callable[[], tuple[list[Outcome], float]]]] = deque()
        rows_per_batch, pending_bytes = 1, 0
        while True:
            while len(pending) < 4 * pool.count and pending_bytes < _PENDING_BYTES:
                batch, size = _next_batch(jobs, rows_per_batch)
                if not batch:
                    break
                pending.append((batch, size, pool.submit("timed", batch)))
                pending_bytes += size
            if not pending:
                return
            batch, size, wait = pending.popleft()
            try:
                outcomes, seconds = wait()
            except WorkerDied:
                raise UserError(
                    f"A worker died at or soon after row {batch[0].number} of {self._sources[batch[0].source].path}, "
                    "out of memory or in a decoder. No dataset was written. Try fewer --workers, or check those rows."
                ) from None
            pending_bytes -= size
            fitting = int(len(batch) * _BATCH_SECONDS / max(seconds, 1e-6))
            rows_per_batch = max(1, min(fitting, 2 * len(batch), _BATCH_ROWS))
            yield from zip(batch, outcomes, strict=True)

    def write(self, rows: Iterable[tuple[ShardJob, Outcome]]) -> None:
        for job, outcome in rows:
            self._add(self._placed(job, outcome))

    def write_holding_out(self, rows: Iterable[tuple[ShardJob, Outcome]], fraction: float, by_row: bool) -> None:
        """The rows wait in a file until all are known. Their media files are copied only then."""
        holdout = Holdout(self._sources, fraction)
        with TemporaryFile(dir=self._root) as waiting:
            for job, outcome in rows:
                pickle.dump(row := self._placed(job, outcome), waiting)
                if row.split.split == "train":
                    holdout.add(job.source, job.number, () if by_row else [*outcome.digests, *outcome.ties])
            held_out = iter(holdout.choose())
            waiting.seek(0)
            for _ in range(self.report.written):
                row = pickle.load(waiting)
                self._add(row._replace(split=DRAWN) if row.split.split == "train" and next(held_out) else row)

    def _placed(self, job: ShardJob, outcome: Outcome) -> _Placed:
        split = outcome.split if self._stated_splits or outcome.payloads else Stated("train", "as the run began")
        return _Placed(
            split, job.source, job.row.part, outcome.samples, outcome.content, outcome.digests, outcome.kind, job.number
        )

    def _add(self, row: _Placed) -> None:
        """A part's rows must follow one another within their split."""
        source, split = self._sources[row.source], row.split.split
        self.report.count_placed(row.split, self._names[row.source])
        self._overlap.add(split, row.content, row.digests)
        self._kinds[split].setdefault(row.kind, f"{self._names[row.source]} row {row.number}")
        first = SplitPart(row.part or self._names[row.source], repeats=source.repeats if split == "train" else 1)
        self._parts[split].setdefault((row.source, row.part), first).samples += len(row.samples)
        for sample in row.samples:
            self._writers[split].add(sample)

    def finish(self) -> None:
        for writer in self._writers.values():
            writer.finish_shard()
        samples = {split: writer.samples for split, writer in self._writers.items()}
        self.report.train, self.report.val, self.report.test = (samples[split] for split in SPLITS)
        named = (split for split, parts in self._parts.items() if any(name is not None for _, name in parts))
        self.report.parts = {split: list(self._parts[split].values()) for split in named}
        if any(split.split != "train" and split != DRAWN for split in self.report.placed):
            self.report.overlaps = self._overlap.lines()
        self._index.finish({split: writer.shards for split, writer in self._writers.items()})
        sums = {shard: crc for writer in self._writers.values() for shard, crc in writer.checksums.items()}
        write_marker(self._root, self._format_version, samples, self.report.parts, sums, self._kinds)

    def close(self) -> None:
        with ExitStack() as stack:  # on a full disk, closing one may fail too
            stack.callback(self._index.close)
            for writer in self._writers.values():
                stack.callback(writer.close)

    def _jobs(self) -> Iterator[ShardJob]:
        read_bytes = all_bytes = 0.0
        for index, source in enumerate(self._sources):
            number, row = 0, None
            for number, row in source.numbered():
                self.report.read += 1
                yield ShardJob(index, number, row)
            self.report.changes.update(source.left_out)
            if source.usual_split == "train":
                all_bytes += (size := source.path.stat().st_size)
                read_bytes += size * row.progress if row else 0
            may_be_empty = source.folder or source.left_out[OTHER_SPLITS]  # or to lie beyond the rows that are taken
            if number == 0 and not (may_be_empty and (self.report.read or source is not self._sources[-1])):
                why = "".join(f" ({what}: {count})" for what, count in source.left_out.items())
                raise UserError(f"{source.path} is empty: it holds no rows{why}. Give a file with at least one.")
        self.report.share_read = read_bytes / all_bytes if read_bytes else 1.0


def _next_batch(jobs: Iterator[ShardJob], rows: int) -> tuple[list[ShardJob], int]:
    batch, size = [], 0
    for job in jobs:
        batch.append(job)
        size += job.row.size
        if len(batch) == rows or size >= _BATCH_BYTES:
            break
    return batch, size


def _check_options(val_fraction: float, max_rejected: float, workers: int) -> None:
    if not 0 <= val_fraction < 1:
        raise UserError(f"The validation fraction must be at least 0 and below 1, not {val_fraction}.")
    if not 0 <= max_rejected <= 1:
        raise UserError(f"--max-rejected is a share from 0 to 1, such as 0.05, not {max_rejected}.")
    if workers < 0:
        raise UserError(f"--workers must be 0 or more, not {workers}.")


def _keep_only_rejections(root: Path) -> None:
    for path in list(root.iterdir()):
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != REJECTED_NAME:
            path.unlink()


def _too_many_rejected(report: ShardReport, lister: str, max_rejected: float) -> UserError:
    cause, count = report.causes.most_common(1)[0]
    verdict, remedy = "No row is usable", "Correct them"
    if report.written:
        verdict = f"{report.share_rejected:.1%} of the rows were rejected, over the limit of {max_rejected:.1%}"
        remedy = "Correct them, or raise the limit with `shard --max-rejected`"
    return UserError(
        f"{verdict}, so no dataset was kept. {report.row_counts()}\n"
        f"{lister} lists the rejected rows. {remedy}, and run again.\n"
        f"The commonest cause is {cause} ({count}). {report.examples[cause]}"
    )
