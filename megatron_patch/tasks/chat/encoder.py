"""The task encoder of the chat task. Our loaders call these methods, and so do Energon's, through the hooks."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from megatron.energon import SkipSample, stateless

from megatron_patch.config.data import READING_KEYS, DataConfig
from megatron_patch.config.parse import parse_data_keys
from megatron_patch.config.schema import Config, ModelConfig, all_keys
from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.datasets.kinds import require_kinds
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.loader import BatchLoader
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.media.reductions import Reduction
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.packing import best_fit_packs
from megatron_patch.data.record import Record
from megatron_patch.data.rows import RowJobs
from megatron_patch.data.skips import MIN_SAMPLES_JUDGED, Skip, skipping_failures
from megatron_patch.data.workers import result_bytes
from megatron_patch.errors import UserError
from megatron_patch.models.common.labels import IGNORED, TokenRun
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.models.locate import context_length, locate_start
from megatron_patch.tasks.chat.energon import EnergonHooks
from megatron_patch.tasks.chat.samples import Batch, EncodedSample, FlatBatch, TokenizedSample
from megatron_patch.tasks.chat.template import stop_for_template
from megatron_patch.tasks.chat.tokenization import RecordTokenizer

_REMOTE_SAMPLES_TRIED = 64  # each takes a request


class ChatTaskEncoder(EnergonHooks):
    def __init__(self, inputs: ChatInputs, seq_length: int, augment: bool = True) -> None:
        """Without `augment`, no picture is degraded and no frame is chosen at random."""
        super().__init__(augment)
        self._inputs = inputs
        self._seq_length = seq_length
        self._records = RecordTokenizer(inputs, seq_length)
        pad_id = inputs.tokenizer.pad_token_id
        self._pad_id = inputs.end_of_document_id if pad_id in (None, *inputs.placeholder_ids.values()) else pad_id

    @classmethod
    def from_pretrained(cls, model: str | Path, **keys: Any) -> Self:
        """An encoder for Energon's loaders. `keys` are `data.*` keys without the prefix, and `chat_template`.

        Without `seq_length`, a row may be as long as the model's context.
        """
        if key := next((key for key in keys if key in _SAMPLER_KEYS), None):
            raise UserError(f"{key} cannot take effect under Energon's loaders. {_SAMPLER_KEYS[key]}.")
        inputs, config = open_inputs(model, keys)
        encoder = cls(inputs, config.seq_length)
        encoder.swap_red_blue, encoder.max_skipped = config.swap_red_blue, config.max_skipped
        encoder.bit_depth = config.bit_depth
        return encoder

    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[TokenizedSample]:
        return [with_bit_depths(piece, record) for piece in self._records.tokenize(key, record, rng, self._augment)]

    def prompt(self, key: str, record: Record, reserve: int = 0) -> TokenizedSample:
        return with_bit_depths(self._records.prompt(key, record, reserve), record)

    def reductions(self, record: Record, pieces: Sequence[TokenizedSample]) -> list[Reduction | None]:
        """For each image that the pieces show. A document's were planned together."""
        groups = [[visual for _, visual in piece.spans if visual.modality == "image"] for piece in pieces]
        if record.kind == "document":
            groups = [[visual for group in groups for visual in group]]
        return [reduction for group in groups for reduction in self._inputs.reductions(group, record.settings)]

    @property
    def template_fault(self) -> str | None:
        """Why the template can hold no conversation at all."""
        return self._records.template.text_fault

    def check_template(self, open_data: Callable[[], Dataset | None]) -> None:
        """Refuses a faulty template, unless a draw from the data does not need what it lacks.

        Any sample that the draw has missed is skipped later, so that it cannot end a run.
        """
        if not self._records.template.image_fault or (dataset := open_data()) is None:
            return
        for position in range(min(len(dataset), _REMOTE_SAMPLES_TRIED if dataset.is_remote else MIN_SAMPLES_JUDGED)):
            try:
                key, record = dataset.record(dataset.index_at(position, seed=0))
                if record.kind != "document":
                    with skipping_failures():
                        self.tokenize(key, record, random.Random(0))
            except (Skip, MediaError) as error:
                stop_for_template(error)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer. The first is the one that training puts there."""
        inputs = self._inputs
        ids = [] if self.template_fault else [self._records.template.end_of_turn_id()]
        ids += [inputs.end_of_document_id, inputs.tokenizer.eos_token_id]
        return tuple(each for each in dict.fromkeys(ids) if each is not None)

    @property
    def generation_prompt(self) -> str:
        """What the template writes to ask for an answer. Empty without a usable template."""
        return "" if self.template_fault else self._records.template.generation_prompt

    def add_pixels(self, piece: TokenizedSample, members: Mapping[str, Member]) -> EncodedSample:
        return self.with_frames(piece, lambda visual: self._inputs.frames(visual, members))

    def with_frames(self, piece: TokenizedSample, frames: Callable[[Visual], list[torch.Tensor]]) -> EncodedSample:
        """`frames` decodes a medium."""
        target = np.full(piece.length, IGNORED)
        target[:-1] = np.where(piece.labelled[1:], piece.ids[1:], IGNORED)
        weights = np.ones(piece.length, dtype=np.float32)
        if piece.weights is not None:
            weights[:-1] = piece.weights[1:]
        return EncodedSample.derive_from(
            piece,
            text=piece.ids,
            target=target,
            weights=weights,
            positions=self._inputs.positions(piece.ids, piece.spans),
            visuals=[(visual, frames(visual)) for _, visual in piece.spans],
            sample_lengths=[piece.length],
        )

    @stateless
    def select_samples_to_pack(self, samples: list[TokenizedSample]) -> list[list[TokenizedSample]]:
        packs = best_fit_packs([sample.length for sample in samples], self._seq_length)
        return [[samples[index] for index in pack] for pack in packs]

    @stateless
    def pack_selected_samples(self, samples: list[EncodedSample]) -> EncodedSample:
        if not samples and self._is_stream:  # only our sampler has planned around the row
            raise SkipSample
        return _joined(samples or [self._filler()])

    @stateless
    def batch(self, samples: list[EncodedSample]) -> Batch:
        return self.collate(samples).padded()

    def collate(self, samples: list[EncodedSample]) -> FlatBatch:
        whole = _joined(samples)
        shown, feature_rows = self.for_tower(whole)
        images = [(visual, frames) for visual, frames in shown if visual.modality == "image"]
        videos = [(visual, frames) for visual, frames in shown if visual.modality == "video"]
        run = TokenRun(
            lengths=whole.sample_lengths,
            tokens=torch.from_numpy(whole.text.astype(np.int64)),
            targets=torch.from_numpy(whole.target),
            positions=torch.from_numpy(whole.positions),
            feature_rows=torch.from_numpy(feature_rows),
            weights=None if (whole.weights == 1).all() else torch.from_numpy(whole.weights),
        )
        form = self._inputs.patch_format
        return FlatBatch(
            keys=[sample.__key__ for sample in samples],
            sample_lengths=[sample.sample_lengths for sample in samples],
            run=run,
            images=[visual for visual, _ in images],
            videos=[visual for visual, _ in videos],
            image_patches=self._patches(images, 3 * form.patch_size**2),
            video_patches=self._patches(videos, 3 * form.temporal_patch_size * form.patch_size**2),
            patch_format=form,
            pad_id=self._pad_id,
        )

    def for_tower(self, row: EncodedSample) -> tuple[list[tuple[Visual, list[torch.Tensor]]], np.ndarray]:
        """The media, and each token's row among their features or -1.

        The tower returns all images' features, then all videos'. Some families have one placeholder for both.
        """
        places = np.flatnonzero(np.isin(row.text, list(self._inputs.placeholder_ids.values())))
        visuals = [visual for visual, _ in row.visuals]
        in_video = np.repeat([each.modality == "video" for each in visuals], [each.tokens for each in visuals])
        assert len(places) == len(in_video), f"{len(places)} placeholders for {len(in_video)} tokens in {row.__key__}"
        feature_rows = np.full(len(row.text), -1)
        feature_rows[places[np.argsort(in_video, kind="stable")]] = np.arange(len(places))
        return row.visuals, feature_rows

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
            weights=np.ones(1, dtype=np.float32),
            positions=np.zeros((3, 1), dtype=np.int64),
            visuals=[],
            sample_lengths=[1],
        )


def with_bit_depths(piece: TokenizedSample, record: Record) -> TokenizedSample:
    """Here, so that no family has to pass them on."""
    if depths := record.bit_depths:
        piece.spans = [(start, replace(each, bit_depth=depths.get(each.members[0]))) for start, each in piece.spans]
    return piece


def _joined(samples: list[EncodedSample]) -> EncodedSample:
    return EncodedSample(
        __key__=",".join(sample.__key__ for sample in samples),
        __restore_key__=(),
        text=np.concatenate([sample.text for sample in samples]),
        target=np.concatenate([sample.target for sample in samples]),
        weights=np.concatenate([sample.weights for sample in samples]),
        positions=np.concatenate([sample.positions for sample in samples], axis=1),
        visuals=[visual for sample in samples for visual in sample.visuals],
        sample_lengths=[length for sample in samples for length in sample.sample_lengths],
    )


#: The keys that our sampler reads, and what does their job under Energon's loaders.
_SAMPLER_KEYS = {
    "path": "Give the path to get_train_dataset or get_val_dataset",
    "val_path": "Give the path to get_val_dataset",
    "weights": "Give each dataset a weight in a metadataset",
    "shuffle": "Give get_train_dataset shuffle_buffer_size and max_samples_per_sequence",
    "packing": "Give get_train_dataset a packing_buffer_size, or none",
    "packing_buffer": "Give get_train_dataset a packing_buffer_size, which counts samples",
    "val_fraction": "Hold rows out with `megatron-patch shard --val-fraction`",
    "workers": "Give WorkerConfig num_workers",
    "balance": "Remove it, since each rank reads its own share",
    "streams": "Remove it, since each worker is a stream",
    "resampling": "Give each dataset a weight in a metadataset",
    **dict.fromkeys(READING_KEYS, "Give it to `megatron-patch shard` as an option"),
}


def open_inputs(model: str | Path, keys: Mapping[str, Any]) -> tuple[ChatInputs, DataConfig]:
    """`keys` are those of `ChatTaskEncoder.from_pretrained`. `seq_length` defaults to the model's context."""
    given = {key: value for key, value in keys.items() if (key, value) != ("seq_length", None)}
    template = given.pop("chat_template", None)
    data_keys = [key.field for key in all_keys().values() if key.group.section == "data"]
    config = parse_data_keys(given, [name for name in data_keys if name not in _SAMPLER_KEYS])
    location = locate_start(Config(model=ModelConfig(path=str(model), chat_template=template and str(template))))
    if "seq_length" not in given:
        config.seq_length = context_length(location)
    return location.family.inputs(location.files, config), config


class PaddedLoader(BatchLoader[Any]):
    def __iter__(self) -> Iterator[Batch]:
        for batch in super().__iter__():
            yield batch.padded()


def open_loader(
    data: Data, inputs: ChatInputs, config: DataConfig, *, split: str, batch_size: int, repeat: bool
) -> PaddedLoader:
    """Never packs."""
    dataset = require_dataset(data, split, config)
    encoder = ChatTaskEncoder(inputs, config.seq_length, augment=split == "train")
    require_kinds(dataset, encoder)
    encoder.check_template(lambda: dataset)
    jobs = RowJobs(dataset, encoder, seed=0, shuffle=config.shuffle)
    return PaddedLoader(
        jobs, batch_size=batch_size, workers=config.workers, repeat=repeat, max_skipped=config.max_skipped
    )
