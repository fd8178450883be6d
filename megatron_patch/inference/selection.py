"""The rows that `generate` and `evaluate` take. A row with several captions is one row, in a file or in shards."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.data.browsing import AnnotationSamples, DatasetSamples, Sample, Samples, mixed
from megatron_patch.data.checks import check_keys
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.datasets.mixture import Mixture
from megatron_patch.data.datasets.opening import held_out_split, require_dataset
from megatron_patch.data.finding.address import HELD_OUT
from megatron_patch.data.listing import Listed, holds_annotations, listed_in
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.shards.samples import ShardJob
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.reading import Reading
from megatron_patch.data.sources.row import Source
from megatron_patch.errors import UserError


@dataclass(frozen=True)
class Selection:
    """The rows of one command. Every rank opens them for itself, as often as it needs.

    Without a `split`: all rows of a file, or a folder's or a dataset's val split, or else its test split.
    """

    config: DataConfig
    split: str | None = None
    limit: int | None = None  #: of each dataset
    sharded: Mixture | None = None  #: a run's own, in place of what `config` lists

    def open(self) -> tuple[Samples, Iterator[Any]]:
        """With the handle of each row, in order."""
        if self.sharded:
            samples: Samples = _DatasetRows(self.dataset(self.sharded), self._most_of_each)
        else:
            check_keys(self.config)
            samples = mixed(listed_in(self.config), self._rows_of)
        return samples, samples.choose(None)

    def most(self, samples: Samples) -> int | None:
        limited = self.limit and min(self.limit * len(samples.parts), sys.maxsize)
        return min(filter(None, (limited, samples.known_size)), default=None)

    def sources(self, listed: Listed) -> list[Source]:
        """Of annotations."""
        at = listed.address
        return listed.sources(at if self.split or at.is_file else replace(at, split=at.split or HELD_OUT))

    def dataset(self, data: Listed | Mixture) -> Dataset:
        keys, split = replace(self.config, resampling=False), self.split or "val"
        if isinstance(data, Listed):
            written, data = data.written, Mixture((data.member(),))
            if not (own := self.split or next(iter(data.members[0].splits), None) or held_out_split(data, keys)):
                raise UserError(
                    f"{written} has no val or test split. To answer its training samples, add --split train."
                )
            split = own
        return require_dataset(data, split, keys)

    @property
    def _most_of_each(self) -> int:
        return min(self.limit or sys.maxsize, sys.maxsize)

    def _rows_of(self, listed: Listed) -> Samples:
        if holds_annotations(listed.address):
            return _AnnotationRows(listed, self.sources(listed), self.split, self._most_of_each)
        return _DatasetRows(self.dataset(listed), self._most_of_each)


class _AnnotationRows(AnnotationSamples):
    def __init__(self, listed: Listed, sources: list[Source], split: str | None, most: int) -> None:
        super().__init__(listed.name, sources, Reading.of(listed.config), split=split, needs_answers=False)
        self._most = most

    def choose(self, limit: int | None) -> Iterator[ShardJob]:
        taken = Counter[str]()
        for job in super().choose(limit):
            if taken[part := self._part_names[job.source]] < self._most:
                taken[part] += 1
                yield job
                if taken.total() == self._most * len(self.parts):
                    return


class _DatasetRows(DatasetSamples):
    """A handle has the indices of all samples that one row became."""

    def __init__(self, dataset: Dataset, most: int) -> None:
        super().__init__(dataset)
        self._most = most

    def choose(self, limit: int | None) -> Iterator[Any]:
        for name, dataset in self._datasets.items():
            yield from ((name, indices) for indices in itertools.islice(_rows_in(dataset), self._most))

    def load(self, handle: Any) -> list[Sample]:
        name, indices = handle
        return [sample for index in indices for sample in DatasetSamples.load(self, (name, index))]


def _rows_in(dataset: Dataset) -> Iterator[list[int]]:
    """A row's captions follow one another in our shards, under keys that differ only after the last hyphen."""

    def row_at(index: int) -> object:
        try:
            key, record = dataset.record(index)
        except (Skip, MediaError):
            return index
        return (key.rpartition("-")[0], record.source, record.row) if record.kind == "document" else index

    if not dataset.media_checked:  # it is not ours, and a sample may be slow to read
        return ([index] for index in range(len(dataset)))
    return (list(indices) for _, indices in itertools.groupby(range(len(dataset)), row_at))
