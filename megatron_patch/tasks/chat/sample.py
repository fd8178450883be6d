"""A sample on its way to a batch: as stored, tokenised, and with pixels."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, Self

import numpy as np
import torch
from megatron.energon import Sample, basic_sample_keys, edataclass

from megatron_patch.data.datasets.foreign import record_of_row
from megatron_patch.data.energon.internals import index_in_split
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Record


@edataclass
class ChatMLSample(Sample):
    """A conversation, a question with answers, or a document."""

    record: Record
    members: Mapping[str, Member]  #: the media that the record names
    draw_seed: str = ""  #: of its answer and its augmentation in this pass; the encoder sets it

    @classmethod
    def from_row(cls, crude: dict[str, Any], row: dict[str, Any]) -> Self:
        """For a cooker. `row` is in any dialect that `shard` reads, with bytes or pictures in place of paths.

        A row that `shard` would reject raises Skip, which the encoder counts.
        """
        dataset = str(crude["__sources__"][0].dataset_path)
        record, members = record_of_row(row, (crude["__key__"], dataset, index_in_split(crude["__restore_key__"]) + 1))
        return cls(**basic_sample_keys(crude), record=record, members=members)


@edataclass
class TokenizedSample(Sample):
    """Everything but the pixels."""

    ids: np.ndarray  #: int32 [length], with a placeholder for every token of every visual
    labelled: np.ndarray  #: bool [length]: the tokens that the model learns to predict
    spans: list[tuple[int, Visual]]  #: each visual, after the index of its first placeholder
    shrunk: bool
    members: Mapping[str, Member]
    counts: dict[str, int] = field(default_factory=dict)  #: of what was left out of it, by kind

    @property
    def length(self) -> int:
        return len(self.ids)


@edataclass
class EncodedSample(Sample):
    """One row: a sample, or several that are packed."""

    text: np.ndarray  #: [length]
    target: np.ndarray  #: [length], shifted within each sample
    positions: np.ndarray  #: [3, length], from 0 in each sample
    visuals: list[tuple[Visual, list[torch.Tensor]]]  #: each with its resized frames
    sample_lengths: list[int]
