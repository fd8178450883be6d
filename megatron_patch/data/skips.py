"""Samples that are left out: why, how they are counted, and when there are too many."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.record import Record
from megatron_patch.errors import UserError

logger = logging.getLogger(__name__)

#: The limit is a share of at least this many samples, or of a whole pass, so that a few early skips do not end a run.
MIN_SAMPLES_JUDGED = 1000
#: A stream has nothing else to give once it has brought this many more bad samples in a row than two rounds of them.
_HOPELESS_RUN = 100

#: The reason where the template cannot hold even the plainest sample of its kind. A run stops for it at its start.
BAD_TEMPLATE = "bad_template"

_REMEDIES = {
    "too_long": "Raise data.seq_length, or lower data.max_pixels or data.video_max_frames",
    "no_labels": "Give each conversation an assistant turn",
    "bad_media": "Replace or remove those files",
    "damaged": "Copy or shard the dataset again",
    "wrong_kind": "Set train.task for this data, or give data for this task: `shard --as regions` writes regions",
    "has_margin": "Remove the rows' margins, or choose another preference.loss",
    "no_video": "Train a model that takes video, or leave those samples out",
    "held_out": "Put those samples in tars of their own, such as val-0.tar, or add #as=train to train on them",
    "no_regions": "Give those images larger regions, or narrow the jitter",
    "refused_by_template": "Give those samples the turns that the template asks for, or set model.chat_template",
    "dropped_by_template": "Put the system turn first and the media into user turns, or set model.chat_template",
    BAD_TEMPLATE: "Those samples need another template",
    "encoding_failed": "Correct or remove those samples. If they are sound, the encoder is at fault",
}


class Skip(Exception):
    """Raised for a sample that cannot be trained on. `reason` is a fixed name such as "too_long"."""

    def __init__(self, reason: str, detail: str, modality: str | None = None) -> None:
        """`modality` is for a sample that has no record yet to tell it."""
        super().__init__(reason, detail, modality)
        self.modality = modality
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


@dataclass(frozen=True)
class Skipped:
    reason: str
    modality: str  #: "text", "image", "video", or "unknown" when the record itself is unreadable
    sample: str  #: where the user finds it
    detail: str

    @classmethod
    def of(cls, error: Skip | MediaError, modality: str, sample: str) -> "Skipped":
        skip = as_skip(error)
        return cls(skip.reason, skip.modality or modality, sample, skip.detail)

    @property
    def counter(self) -> str:
        return f"{self.reason}/{self.modality}"


def as_skip(error: Skip | MediaError) -> Skip:
    return error if isinstance(error, Skip) else Skip("bad_media", f"a file {error}")


@contextmanager
def skipping_failures() -> Iterator[None]:
    """Around an encoder's work on one sample, so that whatever goes wrong costs only that sample.

    The machine's own faults pass, since they would strike other samples on another rank or after a resume.
    """
    try:
        yield
    except (Skip, MediaError, MemoryError, OSError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else f"encoding it raised {error!r}"
        raise Skip("encoding_failed", cause.rstrip(".")) from error


def describe(record: Record) -> str:
    return f"{record.source} row {record.row} (id {record.id})"


def modality_of(record: Record) -> str:
    return "video" if record.videos else "image" if record.images else "text"


class SkipLog:
    """Counts skips, and logs the first of each kind."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def count(self, skips: list[Skipped]) -> Counter[str]:
        for skip in skips:
            if skip.counter not in self._logged:
                self._logged.add(skip.counter)
                logger.warning("Skipped %s: %s. More like it count as %s.", skip.sample, skip.detail, skip.counter)
        return Counter(skip.counter for skip in skips)


def check_skipped(skipped: Mapping[str, int], judged: int, max_share: float, split: str) -> None:
    """For counts by "reason/modality" that have been added up over the ranks."""
    if (total := sum(skipped.values())) > max_share * judged + 1e-9:
        reason = max(skipped, key=lambda name: skipped[name]).split("/")[0]
        raise UserError(
            f"{total} of {judged} {split} samples were skipped, more than data.max_skipped={max_share} allows. "
            f"The commonest cause is {reason}. {_remedy(reason)}. To go on without them, raise data.max_skipped."
        )


def _remedy(reason: str) -> str:
    return _REMEDIES.get(reason, "Correct or remove those samples")


class SkipLimit:
    """Stops a loader that skips too much. It starts afresh with each pass, so one bad row never adds up."""

    def __init__(self, max_share: float, samples_per_pass: int, least_judged: int = MIN_SAMPLES_JUDGED) -> None:
        self._least_judged = least_judged
        self._max_share = max_share
        self._samples_per_pass = samples_per_pass
        self._pass = -1
        self._seen = 0
        self._in_a_row = 0
        self._reasons: Counter[str] = Counter()
        self._examples: dict[str, Skipped] = {}

    def see(self, position: int, skip: Skipped | None) -> None:
        if position // self._samples_per_pass != self._pass:
            self._pass, self._seen, self._reasons = position // self._samples_per_pass, 0, Counter()
        self._seen += 1
        self._in_a_row = self._in_a_row + 1 if skip else 0
        if skip is None:
            return
        self._reasons[skip.reason] += 1
        self._examples.setdefault(skip.reason, skip)
        skipped = self._reasons.total()
        if skipped >= self._samples_per_pass or self._in_a_row >= 2 * self._samples_per_pass:
            raise UserError(f"Every sample was skipped. {self._cause()}.")
        if skipped > self._max_share * max(self._seen, self._least_judged) + 1e-9:
            raise UserError(
                f"{skipped} of {self._seen} samples were skipped, more than data.max_skipped={self._max_share} allows. "
                f"{self._cause()}. To train without them, raise data.max_skipped."
            )

    def _cause(self) -> str:
        example = self._examples[self._reasons.most_common(1)[0][0]]
        where = f"as in {example.sample}: {example.detail}"
        return f"The commonest cause is {example.reason}, {where}. {_remedy(example.reason)}"


class StreamLimit(SkipLimit):
    """For a stream that does not say where its passes end. Each bad sample counts once, however often it returns."""

    def __init__(self, max_share: float | None) -> None:
        """None never stops."""
        super().__init__(max_share or 0.0, samples_per_pass=sys.maxsize)
        self._stops = max_share is not None
        self._bad: set[str] = set()

    def note(self, skip: Skipped | None) -> None:
        if not self._stops:
            return
        if skip is None or skip.sample not in self._bad:
            self._bad.update([skip.sample] if skip else [])
            self.see(0, skip)
            return
        self._in_a_row += 1
        if self._in_a_row > 2 * len(self._bad) + _HOPELESS_RUN:
            raise UserError(f"Every sample was skipped, {self._in_a_row} in a row in one worker. {self._cause()}.")
