"""The rows that `verify` runs: the user's first ones, or made-up ones."""

import contextlib
import itertools
import math
from collections.abc import Iterator

from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.loader import BatchLoader
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.rows import RowJobs
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import FlatBatch
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.verification.probe import MEDIA, Row, probe_rows, probe_samples

#: Made-up rows shrink to this length if they can, since SmolVLM enlarges every image until it takes gigabytes.
PROBE_LENGTH = 512
MOST_BATCHES = 3


def first_rows(task: ChatTask, shards: str | None) -> list[Row]:
    if shards is None:
        return probe_rows(len(MEDIA), _takes_video(task))
    dataset, rows = require_dataset(shards, "train", task.config.data.swap_red_blue), []
    for position in range(min(task.config.train.global_batch_size, len(dataset))):
        index = dataset.index_at(position, seed=None)
        with contextlib.suppress(Skip, MediaError):  # the loader reports it
            rows.append(Row(*dataset.record(index), dataset.members(index)))
    return rows


def global_batches(task: ChatTask, shards: str | None) -> Iterator[list[FlatBatch]]:
    """The micro-batches of each of the first few, as far as they bring other rows."""
    if shards is None:
        yield from (_made_up(task, seed) for seed in range(MOST_BATCHES))
        return
    rows, size = task.config.train.global_batch_size, task.config.train.micro_batch_size or 1
    data = task.config.data
    dataset = require_dataset(shards, "train", data.swap_red_blue, resampling=data.resampling)
    count = min(MOST_BATCHES, math.ceil(len(dataset) / rows))
    jobs = RowJobs(dataset, task.encoder(training=True), seed=0, shuffle=False)
    loader = BatchLoader(jobs, batch_size=size, workers=0, repeat=True, max_skipped=data.max_skipped)
    yield from map(list, itertools.islice(itertools.batched(loader, rows // size), count))


def _made_up(task: ChatTask, seed: int, length: int = PROBE_LENGTH) -> list[FlatBatch]:
    train, longest = task.config.train, task.config.data.seq_length
    encoder = ChatTaskEncoder(task.inputs, min(length, longest), augment=False)
    try:
        samples = probe_samples(encoder, train.global_batch_size, _takes_video(task), seed)
    except UserError:
        if length >= longest:
            raise
        return _made_up(task, seed, 2 * length)
    return [encoder.collate(list(some)) for some in itertools.batched(samples, train.micro_batch_size or 1)]


def _takes_video(task: ChatTask) -> bool:
    return "video" in task.inputs.placeholder_ids
