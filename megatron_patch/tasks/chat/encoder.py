"""The Energon task encoder of the chat task. Our loaders call its hooks, and so can Energon's own."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
from megatron.energon import SkipSample, TaskEncoder, VQASample, stateless

from megatron_patch.data.arena import result_bytes
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.packing import best_fit_packs
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip, SkipLog, Skipped, modality_of
from megatron_patch.tasks.chat.batch import IGNORED, Batch
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.sample import ChatMLSample, EncodedSample, TokenizedSample, from_vqa
from megatron_patch.tasks.chat.tokenization import RecordTokenizer


class ChatTaskEncoder(TaskEncoder):
    def __init__(self, inputs: ChatInputs, seq_length: int, augment: bool = True) -> None:
        """Without `augment`, no picture is degraded and no frame is chosen at random."""
        super().__init__()
        self.skipped: Counter[str] = Counter()  #: by this process, under Energon's loaders, which count none
        self._inputs = inputs
        self._seq_length = seq_length
        self._records = RecordTokenizer(inputs, seq_length, augment)
        self._skip_log = SkipLog()
        pad_id = inputs.tokenizer.pad_token_id
        self._pad_id = inputs.end_of_document_id if pad_id in (None, *inputs.placeholder_ids.values()) else pad_id

    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[TokenizedSample]:
        return self._records.tokenize(key, record, rng)

    def prompt(self, key: str, record: Record, reserve: int = 0) -> TokenizedSample:
        return self._records.prompt(key, record, reserve)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer. The first is the one that training puts there."""
        return self._records.stop_ids()

    def add_pixels(self, piece: TokenizedSample, members: Mapping[str, Member]) -> EncodedSample:
        target = np.full(piece.length, IGNORED)
        target[:-1] = np.where(piece.labelled[1:], piece.ids[1:], IGNORED)
        return EncodedSample.derive_from(
            piece,
            text=piece.ids,
            target=target,
            positions=self._inputs.positions(piece.ids, piece.spans),
            visuals=[(visual, self._inputs.frames(visual, members)) for _, visual in piece.spans],
            sample_lengths=[piece.length],
        )

    @stateless(restore_seeds=True)
    def preencode_sample(self, sample: ChatMLSample | VQASample) -> Iterator[TokenizedSample]:
        modality = "image" if isinstance(sample, VQASample) else modality_of(sample.record)
        try:
            chat = from_vqa(sample) if isinstance(sample, VQASample) else sample
            pieces = self.tokenize(chat.__key__, chat.record, random.Random(random.getrandbits(64)))
        except (Skip, MediaError) as error:
            raise self._count_skip(error, modality, sample.__key__) from None
        for piece in pieces:
            origin = {name: getattr(chat, name) for name in ("__restore_key__", "__subflavors__", "__sources__")}
            yield replace(piece, members=chat.members, **origin)

    @stateless
    def select_samples_to_pack(self, samples: list[TokenizedSample]) -> list[list[TokenizedSample]]:
        packs = best_fit_packs([sample.length for sample in samples], self._seq_length)
        return [[samples[index] for index in pack] for pack in packs]

    @stateless
    def postencode_sample(self, sample: TokenizedSample) -> EncodedSample:
        try:
            return self.add_pixels(sample, sample.members)
        except MediaError as error:
            modality = "video" if any(visual.modality == "video" for _, visual in sample.spans) else "image"
            raise self._count_skip(error, modality, sample.__key__) from None

    @stateless
    def pack_selected_samples(self, samples: list[EncodedSample]) -> EncodedSample:
        samples = samples or [self._filler()]
        return EncodedSample(
            __key__=",".join(sample.__key__ for sample in samples),
            __restore_key__=(),
            text=np.concatenate([sample.text for sample in samples]),
            target=np.concatenate([sample.target for sample in samples]),
            positions=np.concatenate([sample.positions for sample in samples], axis=1),
            visuals=[visual for sample in samples for visual in sample.visuals],
            sample_lengths=[length for sample in samples for length in sample.sample_lengths],
        )

    @stateless
    def batch(self, samples: list[EncodedSample]) -> Batch:
        shape = (len(samples), max(len(sample.text) for sample in samples))
        text = np.full(shape, self._pad_id, dtype=np.int64)
        target = np.full(shape, IGNORED, dtype=np.int64)
        positions = np.zeros((3, *shape), dtype=np.int64)
        for row, sample in enumerate(samples):
            length = len(sample.text)
            text[row, :length] = sample.text
            target[row, :length] = sample.target
            positions[:, row, :length] = sample.positions

        visuals = [visual for sample in samples for visual in sample.visuals]
        images = [(visual, frames) for visual, frames in visuals if visual.modality == "image"]
        videos = [(visual, frames) for visual, frames in visuals if visual.modality == "video"]
        # Some families have one placeholder for both modalities.
        placeholders = np.logical_or.reduce([text == each for each in self._inputs.placeholder_ids.values()])
        in_video = np.zeros(shape, dtype=bool)
        in_video[placeholders] = np.repeat([v.modality == "video" for v, _ in visuals], [v.tokens for v, _ in visuals])
        form = self._inputs.patch_format
        return Batch(
            __key__=[sample.__key__ for sample in samples],
            __restore_key__=(),
            imgs=self._patches(images, 3 * form.patch_size**2),
            videos=self._patches(videos, 3 * form.temporal_patch_size * form.patch_size**2),
            image_thw_grids=torch.tensor([visual.grid for visual, _ in images], dtype=torch.int64).view(-1, 3),
            video_thw_grids=torch.tensor([visual.grid for visual, _ in videos], dtype=torch.int64).view(-1, 3),
            second_per_grid_ts=torch.tensor([visual.seconds_per_grid for visual, _ in videos], dtype=torch.float32),
            image_input_mask=torch.from_numpy(placeholders & ~in_video),
            video_input_mask=torch.from_numpy(in_video),
            text=torch.from_numpy(text),
            target=torch.from_numpy(target),
            position_ids=torch.from_numpy(positions),
            sample_lengths=[sample.sample_lengths for sample in samples],
            patch_format=form,
        )

    def _patches(self, visuals: list[tuple[Visual, list[torch.Tensor]]], width: int) -> torch.Tensor:
        """Cut only now, so that they are written straight to where the trainer reads them."""
        counts = [math.prod(visual.grid) for visual, _ in visuals]
        patches = result_bytes(sum(counts), width)
        for (visual, frames), part in zip(visuals, patches.split(counts), strict=True):
            self._inputs.write_patches(visual, frames, part)
        return patches

    def _filler(self) -> EncodedSample:
        """One token without a label, for a row whose media failed to decode."""
        return EncodedSample(
            __key__="",
            __restore_key__=(),
            text=np.array([self._pad_id]),
            target=np.array([IGNORED]),
            positions=np.zeros((3, 1), dtype=np.int64),
            visuals=[],
            sample_lengths=[1],
        )

    def _count_skip(self, error: Skip | MediaError, modality: str, key: str) -> SkipSample:
        reason, detail = (error.reason, error.detail) if isinstance(error, Skip) else ("bad_media", f"a file {error}")
        self.skipped += self._skip_log.count([Skipped(reason, modality, key, detail)])
        return SkipSample()
