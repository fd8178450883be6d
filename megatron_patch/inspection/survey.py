"""Puts the chosen samples through the task encoder, as training does, and counts what comes out."""

import itertools
import random
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from megatron_patch.data.browsing import Sample, Samples
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.reductions import Reduction, Reductions, reductions_of
from megatron_patch.data.record import Box, Point, Record
from megatron_patch.data.skips import Skip, as_skip, modality_of, skipping_failures
from megatron_patch.data.sources.finishing import Remarks, typed_control_tokens
from megatron_patch.data.workers import Workers
from megatron_patch.inspection.views import Viewer
from megatron_patch.tasks.chat.template import TOOL_SAMPLES

_HANDLES_PER_JOB = 32
_MAX_EXAMPLE_KINDS = 200


@dataclass(frozen=True)
class Finding:
    part: str
    source: str
    modality: str
    label: str
    lengths: tuple[int, ...] = ()  #: of each row; a long document has several
    media_tokens: int = 0
    trained_tokens: int = 0
    shrunk: bool = False
    drop: Skip | None = None
    unused_fields: Sequence[str] = ()
    typed_tokens: Sequence[str] = ()
    counts: Mapping[str, int] = field(default_factory=dict)  #: of what reading and encoding it changed or left out
    grounded: bool = False
    reductions: Sequence[Reduction | None] = ()  #: for each image


@dataclass
class Tally:
    samples: int = 0
    dropped: int = 0
    shrunk: int = 0
    split: int = 0
    trained_tokens: int = 0
    lengths: array = field(default_factory=lambda: array("q"))  #: of each row
    media_tokens: array = field(default_factory=lambda: array("q"))  #: of each kept sample that has media

    def add(self, finding: Finding) -> None:
        self.samples += 1
        self.dropped += finding.drop is not None
        self.shrunk += finding.shrunk
        self.split += len(finding.lengths) > 1
        self.trained_tokens += finding.trained_tokens
        self.lengths.extend(finding.lengths)
        if finding.media_tokens:
            self.media_tokens.append(finding.media_tokens)


class Survey:
    def __init__(self, samples: Samples, viewer: Viewer) -> None:
        self.samples, self.encoder, self.viewer = samples, viewer.encoder, viewer
        self.total = Tally()
        self.by_part: dict[str, Tally] = defaultdict(Tally)
        self.by_source: dict[tuple[str, str, str], Tally] = defaultdict(Tally)  #: by part, source and modality
        self.drops: Counter[str] = Counter()
        self.remarks = Remarks()
        self.reductions = Reductions()
        self.counts: Counter[str] = Counter()
        self.first_drops: dict[str, Finding] = {}
        #: For each kind of sample, a few handles, each with the sample's place among those that the handle loads.
        self._examples: dict[tuple[object, ...], list[tuple[Any, int]]] = {}

    def run(self, limit: int | None, examples: int, workers: int) -> None:
        for handle, findings in self._measured(limit, workers):
            for place, finding in enumerate(findings):
                self._count(finding)
                reason = finding.drop and finding.drop.reason
                marks = (
                    finding.shrunk,
                    any(finding.reductions),
                    finding.grounded,
                    "stripped_reasoning" in finding.counts,
                    TOOL_SAMPLES in finding.counts,
                )
                kind = (finding.part, finding.source, finding.modality, *marks, reason)
                if kind in self._examples or len(self._examples) < _MAX_EXAMPLE_KINDS:
                    kept = self._examples.setdefault(kind, [])
                    if len(kept) < (2 if reason else examples):
                        kept.append((handle, place))

    def examples(self, count: int) -> Iterator[Sample]:
        """One of each kind in turn, so that a rare source, modality or fault shows too."""
        rounds = itertools.zip_longest(*self._examples.values())
        for handle, place in itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), count):
            yield self.samples.load(handle)[place]

    def encode(self, sample: Sample) -> Sequence[Any]:
        """Raises Skip."""
        if isinstance(sample.record, Skip):
            raise sample.record
        try:
            rng = random.Random(sample.draw_seed or sample.label)
            with skipping_failures():
                pieces = self.encoder.tokenize(sample.label, sample.record, rng)
            if not sample.media_checked and modality_of(sample.record) != "text":
                members = sample.members()
                for piece in pieces:
                    with skipping_failures():
                        self.encoder.add_pixels(piece, members)
        except MediaError as error:
            raise as_skip(error) from None
        return pieces

    def measure(self, handles: Sequence[Any]) -> list[list[Finding]]:
        """The workers' job."""
        return [list(map(self._finding, self.samples.load(handle))) for handle in handles]

    def _measured(self, limit: int | None, workers: int) -> Iterator[tuple[Any, list[Finding]]]:
        started: deque[tuple[Sequence[Any], Callable[[], list[list[Finding]]]]] = deque()
        with closing(Workers(self, workers)) as pool:
            for handles in itertools.batched(self.samples.choose(limit), _HANDLES_PER_JOB):
                started.append((handles, pool.submit("measure", handles)))
                if len(started) > 2 * workers:
                    done, result = started.popleft()
                    yield from zip(done, result(), strict=True)
            for done, result in started:
                yield from zip(done, result(), strict=True)

    def _finding(self, sample: Sample) -> Finding:
        modality = modality_of(sample.record) if isinstance(sample.record, Record) else "unknown"
        origin = (sample.part, sample.source, modality, sample.label)
        try:
            pieces = self.encode(sample)
        except Skip as skip:
            return Finding(*origin, drop=skip)
        assert isinstance(sample.record, Record)
        media, trained = zip((0, 0), *map(self.viewer.tokens, pieces), strict=True)
        return Finding(
            *origin,
            lengths=tuple(piece.length for piece in pieces),
            media_tokens=sum(media),
            trained_tokens=sum(trained),
            shrunk=any(piece.shrunk for piece in pieces),
            unused_fields=sample.unused_fields,
            typed_tokens=typed_control_tokens(sample.record),
            counts=sum((Counter(piece.counts) for piece in pieces), Counter(sample.changes)),
            grounded=any(isinstance(part, Box | Point) for turn in sample.record.turns for part in turn.parts),
            reductions=reductions_of(self.encoder, sample.record, pieces),
        )

    def _count(self, finding: Finding) -> None:
        self.total.add(finding)
        self.reductions.add(finding.reductions)
        self.remarks.count(finding.unused_fields, finding.typed_tokens)
        self.counts.update(finding.counts)
        self.by_part[finding.part].add(finding)
        self.by_source[finding.part, finding.source, finding.modality].add(finding)
        if finding.drop:
            self.drops[finding.drop.reason] += 1
            self.first_drops.setdefault(finding.drop.reason, finding)
