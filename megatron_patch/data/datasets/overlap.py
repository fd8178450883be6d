"""Counts the validation samples of a mixture that another of its datasets trains on."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.datasets.mixture import Data, Mixture
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.record import Record
from megatron_patch.data.shards.media import digest_of
from megatron_patch.data.shards.samples import content_digest
from megatron_patch.data.skips import Skip

logger = logging.getLogger(__name__)

_SECONDS = 20  #: for each of the two splits, while the other ranks wait


def warn_of_overlap(data: Data, keys: DataConfig) -> None:
    """`shard` has counted it within each dataset."""
    if not isinstance(data, Mixture) or len(data.members) + len(data.validation) < 2:
        return
    if (val := open_dataset(data, "val", keys)) is None:
        return
    if data.validation and open_dataset(replace(data, validation=()), "val", keys):
        logger.info("data.val_path takes the place of the validation rows of data.path, which are not used.")
    if (train := open_dataset(data, "train", replace(keys, resampling=False))) is None:
        return
    by_text, read = defaultdict(list), 0
    for index, record in _records(val):
        by_text[content_digest(record, ())].append(index)
        read += 1
    same, compared = 0, 0
    by_media: dict[bytes, dict[bytes, int]] = {}  # of the texts that were met: media are read only then
    for index, record in _records(train):
        compared += 1
        if (text := content_digest(record, ())) in by_text:
            with suppress(Skip, MediaError):
                if text not in by_media:
                    by_media[text] = Counter(_media_digest(val, each) for each in by_text[text])
                same += by_media[text].pop(_media_digest(train, index), 0)
    if same:
        logger.warning("Overlap: %d of %d validation samples also occur in training.", same, read)
    if compared < train.span or read < val.span:
        logger.info("The search for overlap compared %d validation samples with %d training samples.", read, compared)


def _records(dataset: Dataset) -> Iterator[tuple[int, Record]]:
    end = time.monotonic() + _SECONDS
    for index in range(dataset.span):
        if time.monotonic() > end:
            return
        with suppress(Skip, MediaError):
            yield index, dataset.record(index)[1]


def _media_digest(dataset: Dataset, index: int) -> bytes:
    record, members = dataset.record(index)[1], dataset.members(index)
    names = [*(image.member for image in record.images), *(name for video in record.videos for name in video.members)]
    return digest_of(b"".join(digest_of(members[name]) for name in names))
