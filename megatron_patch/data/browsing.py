"""Chooses the samples to look at, from a dataset or straight from an annotation file, and loads them."""

import json
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from megatron_patch.data.datasets.base import Dataset, shuffled_index
from megatron_patch.data.listing import Listed
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.record import Record
from megatron_patch.data.shards.format import RECORD_MEMBER
from megatron_patch.data.shards.samples import SampleMaker, ShardJob
from megatron_patch.data.shards.tars import MediaFile, TarSample
from megatron_patch.data.skips import Skip, as_skip, describe
from megatron_patch.data.sources.json_files import parse_row
from megatron_patch.data.sources.media_files import is_embedded
from megatron_patch.data.sources.reading import AS_THEY_ARE, Reading
from megatron_patch.data.sources.row import Row, RowError, Source
from megatron_patch.errors import UserError

_LEAST_PER_PART = 50


@dataclass
class Quota:
    """How many samples to look at in one part of the data."""

    size: int = 0
    share: float = 1.0  #: of what training draws
    chosen: int = 0

    def take_share(self, limit: int | None) -> None:
        wanted = self.size if limit is None else max(math.ceil(limit * self.share), min(limit, _LEAST_PER_PART))
        self.chosen = min(wanted, self.size)


@dataclass(frozen=True)
class Sample:
    part: str
    source: str
    label: str  #: where the user finds it
    record: Record | Skip  #: or why there is none
    members: Callable[[], Mapping[str, bytes]] = dict
    media_checked: bool = True
    unused_fields: Sequence[str] = ()
    changes: Mapping[str, int] = field(default_factory=dict)  #: counts of what reading its row clipped or left out
    row: int | None = None  #: in `source`
    id: str | None = None
    columns: Callable[[], dict[str, Any]] = dict  #: those of its row in an annotation file
    draw_seed: str | None = None  #: like the next, only for a sample as a step of a run had it
    pieces: tuple[int, ...] = ()  #: if it has several, those that count


class Samples(Protocol):
    unit: str  #: what the parts count
    parts: dict[str, Quota]  #: complete once `choose` has ended
    known_size: int | None  #: before anything is read

    def choose(self, limit: int | None) -> Iterator[Any]:
        """Picklable handles: the same random ones on every run, or with no limit, all."""

    def load(self, handle: Any) -> list[Sample]: ...


class DatasetSamples:
    unit = "samples"

    def __init__(self, dataset: Dataset) -> None:
        self._datasets = dataset.parts()
        self.parts = {name: Quota(len(self._datasets[name]), share) for name, share in dataset.shares().items()}
        self.known_size: int | None = sum(part.size for part in self.parts.values())

    def choose(self, limit: int | None) -> Iterator[tuple[str, int]]:
        for name, part in self.parts.items():
            part.take_share(limit)
            if part.chosen == part.size:
                yield from ((name, index) for index in range(part.size))
            else:
                yield from ((name, shuffled_index(number, part.size, "inspect")) for number in range(part.chosen))

    def load(self, handle: tuple[str, int]) -> list[Sample]:
        name, index = handle
        return [sample_at(self._datasets[name], index, name)]


def sample_at(dataset: Dataset, index: int, part: str) -> Sample:
    try:
        _, record = dataset.record(index)
    except (Skip, MediaError) as error:
        return Sample(part, dataset.name, f"sample {index + 1} of {part}", as_skip(error), row=index + 1)
    return replace(_sample_of(part, record, partial(dataset.members, index)), media_checked=dataset.media_checked)


class AnnotationSamples:
    """Reads as `shard` does, but writes nothing and opens the media of the chosen rows alone."""

    unit = "rows"
    known_size: int | None = None

    def __init__(
        self,
        name: str,
        sources: Sequence[Source],
        reading: Reading = AS_THEY_ARE,
        *,
        split: str | None = None,
        needs_answers: bool = True,
        resampling: bool = False,
    ) -> None:
        """Each dataset of a meta file is a part. `resampling` draws those by the square roots of their sizes.

        With a `split`, it passes over the rows that `shard` would put in another.
        """
        if resampling and not all(source.listed_as for source in sources):
            raise UserError(f"data.resampling is for a meta file or its shards, which {name} is not. Remove the key.")
        self._name, self._sources, self._resampling, self._split = name, sources, resampling, split
        self._part_names = [source.listed_as or name for source in sources]
        self._make = SampleMaker(sources, reading, needs_answers=needs_answers)
        self.parts = {part: Quota() for part in self._part_names}

    def choose(self, limit: int | None) -> Iterator[ShardJob]:
        chance = random.Random(0)
        reservoirs: dict[str, list[ShardJob]] = {name: [] for name in self.parts}  # a share is known only at the end
        for index, (source, name) in enumerate(zip(self._sources, self._part_names, strict=True)):
            part, reservoir = self.parts[name], reservoirs[name]
            for number, row in enumerate(source.rows, 1):
                if self._split and self._make.split_of(source, row) != self._split:
                    continue
                part.size += 1
                if limit is None:
                    yield ShardJob(index, number, row)
                elif len(reservoir) < limit:
                    reservoir.append(ShardJob(index, number, row))
                elif (place := int(chance.random() * part.size)) < limit:
                    reservoir[place] = ShardJob(index, number, row)
        self._share_out(limit)
        for name, reservoir in reservoirs.items():
            kept = chance.sample(reservoir, min(self.parts[name].chosen, len(reservoir)))
            yield from sorted(kept, key=lambda job: (job.source, job.number))

    def load(self, handle: ShardJob) -> list[Sample]:
        outcome, part = self._make(handle), self._part_names[handle.source]
        columns = partial(own_columns, handle.row)
        if outcome.error is None:
            notes: dict[str, Any] = {
                "unused_fields": outcome.unused_fields,
                "changes": outcome.changes,
                "columns": columns,
            }
            return [replace(_written(part, sample), **notes) for sample in outcome.samples]
        source = self._sources[handle.source].name
        label = f"{source} row {handle.number}" + (f" (id {outcome.id})" if outcome.id else "")
        fault = Skip(outcome.error.cause.replace(" ", "_"), outcome.error.detail)
        return [Sample(part, source, label, fault, row=handle.number, id=outcome.id, columns=columns)]

    def _share_out(self, limit: int | None) -> None:
        if not any(part.size for part in self.parts.values()):
            if self._split:
                raise UserError(f"{self._name} has no rows in the {self._split} split. Choose another with --split.")
            raise UserError(f"{self._name} is empty: it holds no rows. Give a file with at least one.")
        repeats = {name: source.repeats for name, source in zip(self._part_names, self._sources, strict=True)}
        power = 0.5 if self._resampling else 1
        weights = {name: (part.size * repeats[name]) ** power for name, part in self.parts.items()}
        for name, part in self.parts.items():
            part.share = weights[name] / sum(weights.values())
            part.take_share(limit)


def mixed(members: Mapping[Listed, Samples]) -> Samples:
    return _MixedSamples(members) if len(members) > 1 else next(iter(members.values()))


class _MixedSamples:
    """Those of several datasets, each under its own name."""

    known_size: int | None = None

    def __init__(self, members: Mapping[Listed, Samples]) -> None:
        self._members = {listed.name: samples for listed, samples in members.items()}
        self._weights = {listed.name: listed.weight for listed in members}
        self.unit = "samples" if any(each.unit == "samples" for each in members.values()) else "rows"
        self.parts = {
            self._part(name, part): quota for name, each in self._members.items() for part, quota in each.parts.items()
        }

    def choose(self, limit: int | None) -> Iterator[tuple[str, Any]]:
        own_limit = limit and max(math.ceil(limit / len(self._members)), min(limit, _LEAST_PER_PART))
        for name, member in self._members.items():
            yield from ((name, handle) for handle in member.choose(own_limit))
        sizes = {name: sum(quota.size for quota in each.parts.values()) for name, each in self._members.items()}
        amounts = {name: self._weights[name] or size for name, size in sizes.items()}
        for name, member in self._members.items():
            for quota in member.parts.values():
                quota.share *= amounts[name] / sum(amounts.values())

    def load(self, handle: tuple[str, Any]) -> list[Sample]:
        name, inner = handle
        return [replace(sample, part=self._part(name, sample.part)) for sample in self._members[name].load(inner)]

    def _part(self, name: str, part: str) -> str:
        return f"{name}/{part}" if len(self._members[name].parts) > 1 else name


def own_columns(row: Row) -> dict[str, Any]:
    """As JSON can hold them. Embedded media become null."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(name): plain(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        is_media = isinstance(value, bytes) or (isinstance(value, str) and is_embedded(value))
        if is_media or (isinstance(value, float) and not math.isfinite(value)):
            return None
        return value if isinstance(value, str | int | float | None) else str(value)

    try:
        content = parse_row(row.content) if isinstance(row.content, str) else row.content
    except RowError:
        return {}
    return plain(content) if isinstance(content, dict) else {}


def _written(part: str, sample: TarSample) -> Sample:
    contents = {name: content for name, _, content in sample.members}
    record = Record.from_json(json.loads(_bytes_of(contents[RECORD_MEMBER])))
    return _sample_of(part, record, lambda: {name: _bytes_of(content) for name, content in contents.items()})


def _sample_of(part: str, record: Record, members: Callable[[], Mapping[str, bytes]]) -> Sample:
    return Sample(part, record.source, describe(record), record, members, row=record.row, id=record.id)


def _bytes_of(content: bytes | MediaFile) -> bytes:
    return content if isinstance(content, bytes) else Path(content.path).read_bytes()
