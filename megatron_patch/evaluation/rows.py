"""The rows that `generate` answers, as a dataset for a task's validation loaders. Nothing is written or held whole."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_patch.data.browsing import DatasetSamples, Sample
from megatron_patch.data.datasets.base import Dataset, RepeatedBlend
from megatron_patch.data.record import Box, Part, Point, Record, Reference, Slot
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.inference.calls import with_calls
from megatron_patch.inference.decoding import Wording
from megatron_patch.inference.outputs import progress
from megatron_patch.inference.questions import first_fields, question_of, reworded
from megatron_patch.inference.selection import Selection
from megatron_patch.inference.team import Team


@dataclass(frozen=True)
class SurveyedRow:
    fields: dict[str, Any]  #: the first of its line
    label: str
    samples: int  #: its places in the dataset
    fault: Skip | None  #: why it has none
    texts: dict[str, Any]  #: its question and references, for a line without an answer
    kind: str | None  #: of its record

    @property
    def dataset(self) -> str:
        return self.fields["dataset"]


def survey(rows: Selection, wording: Wording, team: Team) -> list[SurveyedRow]:
    """Each rank reads a share, and all get the whole.

    A sample gets the place that it would have in shards, since that draws its answer from several.
    """
    samples, handles = rows.open()
    if team.rank == 0:
        handles = iter(progress(handles, "Reading", rows.most(samples)))
    own = []
    for handle in itertools.islice(handles, team.rank, None, team.size):
        first = (loaded := samples.load(handle))[0]
        fault = None if isinstance(samples, DatasetSamples) else _rejection(first.record)
        count, kind = 0 if fault else len(loaded), first.record.kind if isinstance(first.record, Record) else None
        own.append(SurveyedRow(first_fields(first), first.label, count, fault, _texts(loaded, wording), kind))
    return [row for turn in itertools.zip_longest(*team.gather(own)) for row in turn if row]


def places_in(surveyed: list[SurveyedRow]) -> dict[str, list[tuple[int, int]]]:
    """By dataset, each sample's row, and its number within that."""
    places: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for number, row in enumerate(surveyed):
        if row.samples:
            places[row.dataset] += [(number, sample) for sample in range(row.samples)]
    return dict(places)


def as_dataset(rows: Selection, surveyed: list[SurveyedRow], wording: Wording) -> Dataset:
    reader = _Reader(rows, surveyed)
    parts = {name: _Part(name, places, reader, wording) for name, places in places_in(surveyed).items()}
    return RepeatedBlend("rows", parts, list(map(len, parts.values())))


def _rejection(record: Record | Skip) -> Skip | None:
    if isinstance(record, Skip):
        return record
    if record.kind in ("chat", "vqa") and not (record.answers or any(t.role == "assistant" for t in record.turns)):
        return Skip("no_labels", "it has no answer")
    return None


def _texts(samples: list[Sample], wording: Wording) -> dict[str, Any]:
    records = [each.record for each in samples if isinstance(each.record, Record)]
    with suppress(Skip):
        if records:
            question = question_of(records, wording)
            references = [with_calls(_as_text(each), question.calls) for each in question.references]
            return {"question": _as_text(question.asked), "references": references}
    return {}


def _as_text(parts: Sequence[Part]) -> str:
    """Whatever the model, so shapes are in the source's pixels."""

    def written(part: Part) -> str:
        if isinstance(part, Box | Point):
            return str([round(value) for value in (part.xyxy if isinstance(part, Box) else part.xy)])
        if isinstance(part, Slot):
            return f"<{part.modality}>"
        return part.text if isinstance(part, Reference) else str(part)

    return "".join(map(written, parts))


class _Reader:
    """Goes forward through the rows, and begins again if an earlier one is wanted."""

    def __init__(self, rows: Selection, surveyed: list[SurveyedRow]) -> None:
        self._rows, self._surveyed = rows, surveyed
        self._number = len(surveyed)
        self._loaded: list[Sample] = []
        self._handles: Iterator[Any] = iter(())

    def kinds(self, numbers: Iterable[int]) -> dict[str, str]:
        rows = [self._surveyed[number] for number in numbers]
        return {row.kind: row.label for row in reversed(rows) if row.kind}

    def row(self, number: int) -> list[Sample]:
        if number < self._number:
            (self._samples, self._handles), self._number = self._rows.open(), -1
        if number > self._number:
            handle = next(itertools.islice(self._handles, number - self._number - 1, None), None)
            self._number, self._loaded = number, [] if handle is None else self._samples.load(handle)
            known = self._surveyed[number]
            if len(self._loaded) != known.samples or first_fields(self._loaded[0]) != known.fields:
                raise UserError(f"{known.label} changed while it was being evaluated. Run the command again.")
        return self._loaded


class _Part(Dataset):
    """For a loader in this process that does not shuffle."""

    def __init__(self, name: str, places: list[tuple[int, int]], reader: _Reader, wording: Wording) -> None:
        self.name, self._places, self._reader, self._wording = name, places, reader, wording
        self._waiting: dict[int, Sample] = {}  # by index, those whose media have not been asked for

    def __len__(self) -> int:
        return len(self._places)

    def record(self, index: int) -> tuple[str, Record]:
        sample = self._sample(index)
        if isinstance(sample.record, Skip):
            raise sample.record
        if sample.record.images or sample.record.videos:
            self._waiting[index] = sample
        return f"{self.name} {index}", reworded(sample.record, self._wording)

    def members(self, index: int) -> Mapping[str, bytes]:
        self._waiting = {at: sample for at, sample in self._waiting.items() if at >= index}
        return (self._waiting.get(index) or self._sample(index)).members()

    def fingerprint(self) -> str:
        raise NotImplementedError("no position in these rows is saved")

    def kinds(self) -> Mapping[str, str]:
        return self._reader.kinds(row for row, _ in self._places)

    def _sample(self, index: int) -> Sample:
        row, number = self._places[index]
        return self._reader.row(row)[number]
