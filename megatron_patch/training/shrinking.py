"""What a run says at its start about images that it shows below their own size."""

import random
import time
from contextlib import suppress

from megatron_patch.data.datasets.base import draw_seed
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.reductions import Reductions, reductions_of
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.tasks.base import Task
from megatron_patch.tasks.chat.task import ChatTask

_SAMPLES = 128
_REMOTE_SAMPLES = 16  # each takes a few requests
_SECONDS = 0.5  # long texts, and videos that are read in place, take long to measure


def describe_shrinking(task: Task, data: Data) -> list[str]:
    """From the records of a few random training samples. `data` is what the task's loader was given."""
    if not isinstance(task, ChatTask):
        return []
    keys, seed, encoder = task.config.data, task.config.train.seed, task.encoder(training=True)
    try:
        dataset = require_dataset(data, "train", keys)
    except UserError:  # a subclass's loader may read something else
        return []
    reductions, samples, deadline = Reductions(), 0, None
    for position in range(min(len(dataset), _REMOTE_SAMPLES if dataset.is_remote else _SAMPLES)):
        samples += 1
        with suppress(Skip, MediaError, UserError):  # the loader reports these
            key, record = dataset.record(dataset.index_at(position, seed))
            pieces = encoder.tokenize(key, record, random.Random(draw_seed(seed, position))) if record.images else []
            reductions.add(reductions_of(encoder, record, pieces))
        deadline = deadline or time.monotonic() + _SECONDS  # the first also opens files and compiles the template
        if time.monotonic() > deadline:
            break
    scope = f"In {samples:,} of the {len(dataset):,} training samples"
    return [f"{scope}, {'. '.join(lines)}."] if (lines := reductions.lines()) else []
