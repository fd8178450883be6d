"""A pair as the tokens of its two conversations, with the media that both show at the same size in each.

A pair's length counts the tokens that both begin with once. That holds also where the layout or the layers must compute
them twice, so the same pairs fit, at the same sizes, in any layout.
"""

import bisect
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.preference.records import conversations, pair_of
from megatron_patch.tasks.chat.samples import TokenizedSample
from megatron_patch.tasks.chat.template import PLAIN, REASONED
from megatron_patch.tasks.chat.tokenization import RecordTokenizer, media_in_order, too_long

type Plan = tuple[list[Visual], list[Visual]]  #: of the chosen conversation and the rejected one


@dataclass(frozen=True)
class TokenizedPair:
    chosen: TokenizedSample
    rejected: TokenizedSample
    shared: int  #: the first tokens of both. It ends before the one that predicts a label, since that has two targets
    margin: float
    shrunk: bool = False

    @property
    def length(self) -> int:
        return self.chosen.length + self.rejected.length - self.shared

    @property
    def counts(self) -> dict[str, int]:
        """Whether the export reasons follows from the chosen answers alone."""
        of_rejected = {name: count for name, count in self.rejected.counts.items() if name not in (PLAIN, REASONED)}
        return Counter(self.chosen.counts) | Counter(of_rejected)

    @property
    def visuals(self) -> list[Visual]:
        """Each once."""
        return list(dict.fromkeys(visual for _, visual in self.chosen.spans + self.rejected.spans))

    @property
    def labels(self) -> int:
        return int(self.chosen.labelled[1:].sum() + self.rejected.labelled[1:].sum())

    @property
    def media_tokens(self) -> int:
        own = [visual for start, visual in self.rejected.spans if start >= self.shared]
        return sum(visual.tokens for visual in [visual for _, visual in self.chosen.spans] + own)


class PairTokenizer:
    def __init__(self, inputs: ChatInputs, seq_length: int, records: RecordTokenizer) -> None:
        self._inputs, self._seq_length, self._records = inputs, seq_length, records

    def pair(self, key: str, record: Record, rng: random.Random | None) -> TokenizedPair:
        """With the largest media that let all of it fit a row. Without `rng`, nothing is augmented. Raises Skip."""
        plans = self._plans(conversations(record), rng)
        wanted = next(plans)
        if pair := self._if_it_fits(key, record, wanted):
            return pair
        smaller = list(plans) or [wanted]
        first = bisect.bisect_left(
            smaller, True, hi=len(smaller) - 1, key=lambda plan: bool(self._if_it_fits(key, record, plan))
        )
        return replace(self._pair(key, record, smaller[first]), shrunk=True)

    def _plans(self, both: tuple[Record, Record], rng: random.Random | None) -> Iterator[Plan]:
        """Each conversation's own, which shrink in step. A medium of both follows the chosen one's."""
        seed, (chosen, rejected) = rng.getrandbits(64) if rng else None, map(media_in_order, both)
        own = [
            self._inputs.media_plans(entries, both[0].settings, rng and random.Random(seed))
            for entries in (chosen, rejected)
        ]
        latest: list[list[Visual]] = [[], []]
        for step in itertools.zip_longest(*own):
            latest = [plan or before for plan, before in zip(step, latest, strict=True)]
            planned = dict(zip(chosen, latest[0], strict=True))
            following = [planned.get(entry, visual) for entry, visual in zip(rejected, latest[1], strict=True)]
            yield latest[0], latest[0] if chosen == rejected else following

    def _if_it_fits(self, key: str, record: Record, plan: Plan) -> TokenizedPair | None:
        try:
            return self._pair(key, record, plan)
        except Skip as skip:
            if skip.reason != "too_long":
                raise
            return None

    def _pair(self, key: str, record: Record, plan: Plan) -> TokenizedPair:
        chosen, rejected = (
            self._records.conversation(key, conversation, [visuals], self._seq_length, prompt=False)
            for conversation, visuals in zip(conversations(record), plan, strict=True)
        )
        if np.array_equal(chosen.ids, rejected.ids) and chosen.spans == rejected.spans:
            raise Skip("bad_record", "its two conversations are the same once the chat template has written them")
        pair = TokenizedPair(chosen, rejected, _shared_tokens(chosen, rejected), pair_of(record).margin or 0.0)
        if pair.length > self._seq_length:
            raise too_long(pair.length - pair.media_tokens, pair.media_tokens, self._seq_length)
        return pair


def _shared_tokens(chosen: TokenizedSample, rejected: TokenizedSample) -> int:
    both = min(chosen.length, rejected.length)
    differing = np.flatnonzero(chosen.ids[:both] != rejected.ids[:both])[:1].tolist()
    predicting = [int(each.labelled[1:].argmax()) for each in (chosen, rejected)]
    other_media = [start for start, _ in set(chosen.spans) ^ set(rejected.spans)]
    return min(differing + predicting + other_media)
