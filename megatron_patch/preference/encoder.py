"""Pairs on their way to a batch: as two whole conversations, whose common media are decoded and sent once."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from megatron.energon import edataclass

from megatron_patch.data.media.pixels import Member
from megatron_patch.data.media.reductions import Reduction
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.preference.keys import PreferenceKeys
from megatron_patch.preference.records import KIND
from megatron_patch.preference.tokenization import PairTokenizer, TokenizedPair
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder, with_bit_depths
from megatron_patch.tasks.chat.samples import EncodedSample, FlatBatch


@edataclass
class EncodedPairs(EncodedSample):
    """A row. Its samples are each pair's chosen conversation, and then its rejected one."""

    margins: list[float]


@dataclass(kw_only=True)
class PairBatch(FlatBatch):
    """Tokens that show the same medium name the same features, so it cannot be `padded` for transformers."""

    margins: list[float]  #: of each pair

    def owners(self) -> tuple[int, ...]:
        return tuple(number // 2 for number in super().owners())


class PairEncoder(ChatTaskEncoder):
    record_kind = KIND

    def __init__(self, inputs: ChatInputs, seq_length: int, keys: PreferenceKeys, augment: bool) -> None:
        super().__init__(inputs, seq_length, augment)
        self._keys, self._pairs = keys, PairTokenizer(inputs, seq_length, self._records)

    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[Any]:
        if record.kind != KIND:
            raise Skip("wrong_kind", "it is no pair of a chosen and a rejected answer")
        pair = self._pairs.pair(key, record, rng if self._augment else None)
        if pair.margin and not self._keys.takes_margins:
            raise Skip("has_margin", f"it has a margin, which preference.loss={self._keys.loss} cannot use")
        chosen, rejected = (with_bit_depths(each, record) for each in (pair.chosen, pair.rejected))
        return [replace(pair, chosen=chosen, rejected=rejected)]

    def reductions(self, record: Record, pieces: Sequence[Any]) -> list[Reduction | None]:
        """Of the chosen conversation's images."""
        return super().reductions(record, [pair.chosen for pair in pieces])

    def add_pixels(self, piece: Any, members: Mapping[str, Member]) -> EncodedPairs:
        pair: TokenizedPair = piece
        frames = cache(lambda visual: self._inputs.frames(visual, members))
        both = super().pack_selected_samples([self.with_frames(each, frames) for each in (pair.chosen, pair.rejected)])
        return EncodedPairs(**_fields(both), margins=[pair.margin])

    def pack_selected_samples(self, samples: list[Any]) -> EncodedPairs:
        return EncodedPairs(**_fields(super().pack_selected_samples(samples)), margins=_margins(samples))

    def collate(self, samples: list[Any]) -> PairBatch:
        return PairBatch(**_fields(super().collate(samples)), margins=_margins(samples))

    def for_tower(self, row: EncodedSample) -> tuple[list[tuple[Visual, list[torch.Tensor]]], np.ndarray]:
        """What `add_pixels` decoded once is the same list of frames wherever it is shown."""
        shown, feature_rows = super().for_tower(row)
        shown = sorted(shown, key=lambda each: each[0].modality == "video")
        distinct = {id(frames): (visual, frames) for visual, frames in shown}
        ends = dict(zip(distinct, itertools.accumulate(each.tokens for each, _ in distinct.values()), strict=True))
        rows = [np.arange(ends[id(frames)] - visual.tokens, ends[id(frames)]) for visual, frames in shown]
        return list(distinct.values()), np.concatenate([*rows, [-1]])[feature_rows]


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in fields(instance)}


def _margins(rows: list[EncodedPairs]) -> list[float]:
    return [margin for row in rows for margin in row.margins]
