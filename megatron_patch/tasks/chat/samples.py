"""A sample on its way to the model: as stored, tokenised, with pixels, and in a batch."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from megatron.energon import Batch as EnergonBatch
from megatron.energon import Sample, basic_sample_keys, edataclass
from torch.nn.utils.rnn import pad_sequence

from megatron_patch.data.datasets.foreign import record_of_row
from megatron_patch.data.energon.internals import index_in_split
from megatron_patch.data.media.patch_format import PatchFormat
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Record
from megatron_patch.models.common.labels import IGNORED, TokenRun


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
    weights: np.ndarray | None = None  #: [length]: multiplies the loss of predicting each token; None for all 1

    @property
    def length(self) -> int:
        return len(self.ids)


@edataclass
class EncodedSample(Sample):
    """One row: a sample, or several that are packed."""

    text: np.ndarray  #: [length]
    target: np.ndarray  #: [length], shifted within each sample
    weights: np.ndarray  #: float32 [length], of each target
    positions: np.ndarray  #: [3, length], from 0 in each sample
    visuals: list[tuple[Visual, list[torch.Tensor]]]  #: each with its resized frames
    sample_lengths: list[int]


@edataclass
class Batch(EnergonBatch):
    """Padded rows, for users' own loops and for transformers.

    Media come in the order of their placeholders, row by row. Absent media are empty tensors. Patches are not
    normalised, and a grid counts patches along time, height and width, which are also the axes of `position_ids`.
    """

    imgs: torch.Tensor  #: uint8 [patches, 3 * p * p], without the temporal copy
    videos: torch.Tensor  #: uint8 [patches, 3 * t * p * p]
    image_thw_grids: torch.Tensor  #: int64 [images, 3]
    video_thw_grids: torch.Tensor  #: int64 [videos, 3]
    second_per_grid_ts: torch.Tensor  #: float32 [videos]: each one's seconds per time step
    image_input_mask: torch.Tensor  #: bool [rows, s]
    video_input_mask: torch.Tensor  #: bool [rows, s]
    text: torch.Tensor  #: int64 [rows, s], padded on the right
    target: torch.Tensor  #: int64 [rows, s]: the next token, or IGNORED
    target_weights: torch.Tensor  #: float32 [rows, s]; transformers takes none, so `to_transformers` leaves them out
    position_ids: torch.Tensor  #: int64 [3, rows, s], from 0 in each sample, and 0 in the padding
    sample_lengths: list[list[int]]  #: per row, the length of each sample in it
    patch_format: PatchFormat

    def to_transformers(self) -> dict[str, Any]:
        """The keyword arguments of the transformers model."""
        labels = torch.full_like(self.target, IGNORED)
        labels[:, 1:] = self.target[:, :-1]
        media = self.patch_format.media_arguments(self)
        return {"input_ids": self.text, "labels": labels, **media, **self._attention_arguments()}

    def _attention_arguments(self) -> dict[str, Any]:
        width, device = self.text.shape[1], self.text.device
        if all(len(lengths) == 1 for lengths in self.sample_lengths):
            return {"attention_mask": (torch.arange(width) < torch.tensor(self.sample_lengths)).long().to(device)}
        # transformers keeps packed samples apart only with restarting positions, no mask and no cache.
        restarting = [torch.cat([torch.arange(n) for n in (*row, width - sum(row))]) for row in self.sample_lengths]
        position_ids = self.patch_format.packed_positions(torch.stack(restarting).to(device), self.position_ids)
        return {"position_ids": position_ids, "use_cache": False}


@dataclass(kw_only=True)
class FlatBatch:
    """The rows of a micro-batch end to end, as training takes them."""

    keys: list[str]  #: of each row
    sample_lengths: list[list[int]]  #: per row, the length of each sample in it
    run: TokenRun  #: its `feature_rows` count all images' features, and then all videos'
    images: list[Visual]
    videos: list[Visual]
    image_patches: torch.Tensor  #: as `Batch.imgs`
    video_patches: torch.Tensor
    patch_format: PatchFormat
    pad_id: int

    def owners(self) -> tuple[int, ...]:
        """Each sample's number, or -1 for the filler of a row whose media all failed to decode."""
        numbers, rows = itertools.count(), zip(self.keys, self.sample_lengths, strict=True)
        return tuple(-1 if (key, lengths) == ("", [1]) else next(numbers) for key, lengths in rows for _ in lengths)

    def padded(self) -> Batch:
        run, row_lengths = self.run, [sum(row) for row in self.sample_lengths]

        def rows(values: torch.Tensor, padding: int) -> torch.Tensor:
            return pad_sequence(list(values.split(row_lengths)), batch_first=True, padding_value=padding)

        def grids(visuals: list[Visual]) -> torch.Tensor:
            return torch.tensor([visual.grid for visual in visuals], dtype=torch.int64).view(-1, 3)

        feature_rows = rows(run.feature_rows, -1)
        in_video = feature_rows >= sum(image.tokens for image in self.images)
        return Batch(
            __key__=self.keys,
            __restore_key__=(),
            imgs=self.image_patches,
            videos=self.video_patches,
            image_thw_grids=grids(self.images),
            video_thw_grids=grids(self.videos),
            second_per_grid_ts=torch.tensor([video.seconds_per_grid for video in self.videos], dtype=torch.float32),
            image_input_mask=(feature_rows >= 0) & ~in_video,
            video_input_mask=in_video,
            text=rows(run.tokens, self.pad_id),
            target=rows(run.targets, IGNORED),
            target_weights=rows(torch.ones(len(run.tokens)) if run.weights is None else run.weights, 1),
            position_ids=rows(run.positions.T, 0).permute(2, 0, 1).contiguous(),
            sample_lengths=self.sample_lengths,
            patch_format=self.patch_format,
        )
