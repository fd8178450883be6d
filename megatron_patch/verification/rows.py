"""The rows that `verify` uses: made-up ones of every kind, or the first of the user's data."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.loader import BatchLoader
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn, VideoEntry
from megatron_patch.data.rows import RowJobs
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import EncodedSample, FlatBatch
from megatron_patch.tasks.chat.task import ChatTask

IMAGE, VIDEO = Slot("image"), Slot("video")
WORDS = "the a red small bird boat sits near over under two green stones and river quickly".split()  # noqa: SIM905
#: Taken in turn. The sides are no multiple of a released window, and an odd number of tokens defeats even splits.
MEDIA: list[tuple[Slot, ...]] = [(IMAGE,), (), (VIDEO, IMAGE), (IMAGE, IMAGE), (), (), (VIDEO,), (IMAGE,)]
SIDES = [(140, 196), (84, 84), (168, 56), (56, 140), (84, 140)]


class StoredRow(NamedTuple):
    key: str
    record: Record
    members: Mapping[str, Member]


def probe_samples(encoder: ChatTaskEncoder, count: int, video: bool = True, seed: int = 0) -> list[EncodedSample]:
    samples = []
    for key, record, members in probe_rows(count, video, seed):
        try:
            (piece,) = encoder.tokenize(key, record, random.Random(0))
        except Skip as skip:
            raise UserError(f"A made-up sample cannot be used: {skip.detail}. Give your own, with data.path.") from None
        samples.append(encoder.add_pixels(piece, members))
    return samples


def probe_rows(count: int, video: bool = True, seed: int = 0) -> list[StoredRow]:
    """Without `video`, images stand in."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows = []
    for number in range(count):
        slots = [slot if video else IMAGE for slot in MEDIA[number % len(MEDIA)]]
        members: dict[str, Member] = {}
        images, videos = [], []
        for index, slot in enumerate(slots):
            height, width = rng.choice(SIDES)
            names = tuple(f"{index}-{frame}" for frame in range(1 if slot == IMAGE else 5))
            for name in names:
                members[name] = torch.randint(256, (3, height, width), dtype=torch.uint8, generator=generator)
            if slot == IMAGE:
                images.append(ImageEntry(names[0], width, height))
            else:
                videos.append(VideoEntry(names, False, width, height, len(names), fps=1.5))
        turns = [Turn("user", (*slots, _sentence(rng))), Turn("assistant", (_sentence(rng),))]
        if number % 3 == 1:
            turns += [Turn("user", (_sentence(rng),)), Turn("assistant", (_sentence(rng),))]
        record = Record(str(number), "made-up", number + 1, "chat", tuple(turns), tuple(images), tuple(videos))
        rows.append(StoredRow(record.id, record, members))
    return rows


def _sentence(rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 8))) + "."


#: Made-up rows shrink to this length if they can, since SmolVLM enlarges every image until it takes gigabytes.
PROBE_LENGTH = 512
MOST_BATCHES = 3


def first_rows(task: ChatTask, shards: Data | None) -> list[StoredRow]:
    if shards is None:
        return probe_rows(len(MEDIA), takes_video(task))
    dataset = require_dataset(shards, "train", replace(task.config.data, resampling=False))
    return list(readable_rows(dataset, task.config.train.global_batch_size))


def readable_rows(dataset: Dataset, count: int) -> Iterator[StoredRow]:
    """Of the first `count`."""
    for position in range(min(count, len(dataset))):
        index = dataset.index_at(position, seed=None)
        with contextlib.suppress(Skip, MediaError):  # the loader reports it
            yield StoredRow(*dataset.record(index), dataset.members(index))


def global_batches(task: ChatTask, shards: Data | None) -> Iterator[list[FlatBatch]]:
    """The micro-batches of each of the first few, as far as they bring other rows."""
    if shards is None:
        yield from (_made_up(task, seed) for seed in range(MOST_BATCHES))
        return
    rows, size = task.config.train.global_batch_size, task.config.train.micro_batch_size or 1
    data = task.config.data
    dataset = require_dataset(shards, "train", data)
    count = min(MOST_BATCHES, math.ceil(len(dataset) / rows))
    jobs = RowJobs(dataset, task.encoder(training=True), seed=0, shuffle=False)
    loader = BatchLoader(jobs, batch_size=size, workers=0, repeat=True, max_skipped=data.max_skipped)
    yield from map(list, itertools.islice(itertools.batched(loader, rows // size), count))


def _made_up(task: ChatTask, seed: int, length: int = PROBE_LENGTH) -> list[FlatBatch]:
    train, longest = task.config.train, task.config.data.seq_length
    encoder = ChatTaskEncoder(task.inputs, min(length, longest), augment=False)
    try:
        samples = probe_samples(encoder, train.global_batch_size, takes_video(task), seed)
    except UserError:
        if length >= longest:
            raise
        return _made_up(task, seed, 2 * length)
    return [encoder.collate(list(some)) for some in itertools.batched(samples, train.micro_batch_size or 1)]


def takes_video(task: ChatTask) -> bool:
    return "video" in task.inputs.placeholder_ids
