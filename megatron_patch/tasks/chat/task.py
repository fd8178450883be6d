"""The chat task, as the training loop sees it."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.datasets.opening import open_dataset
from megatron_patch.data.loader import BatchLoader, StepLoader
from megatron_patch.data.media.visual import Visual
from megatron_patch.errors import UserError
from megatron_patch.models.common.architecture import TowerShape
from megatron_patch.models.common.frames import Frames
from megatron_patch.models.common.labels import IGNORED, TokenRun
from megatron_patch.models.common.sequence import RankShare, rank_share
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import flop_estimate, plan_tuning
from megatron_patch.runtime.groups import Groups
from megatron_patch.tasks.base import Losses, MicroBatch, Task
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.exporting import learnt_patches
from megatron_patch.tasks.chat.samples import FlatBatch, TokenizedSample
from megatron_patch.tasks.loaders import training_loader, validation_loaders


@dataclass(frozen=True)
class Description:
    run: TokenRun
    grids: dict[str, list[tuple[int, int]]]  #: each frame's, under the name of its pixels
    digests: dict[str, tuple[int, ...]] = field(default_factory=dict, kw_only=True)


def frame_grids(visuals: list[Visual]) -> list[tuple[int, int]]:
    return [visual.grid[1:] for visual in visuals for _ in range(visual.grid[0])]


def image_tokens(tower: TowerShape, config: Config) -> int:
    """The most that the keys allow one image, whatever the model's processor says."""
    pixels = config.data.max_pixels
    return max(1, pixels // (tower.patch * tower.merge) ** 2) if pixels else config.data.seq_length


class ChatTask(Task):
    #: That the tower gets the loader's pixels, so equal frames have equal features. A subclass must say so itself.
    keeps_pixels = True

    def __init__(self, source: ModelSource, config: Config) -> None:
        self.source, self.config = source, config
        if not source.lacks_inputs:
            self._check_inputs_fit_model()
        tuning = plan_tuning(source, config)
        in_tower = [key for key in map(tuning.host, tuning.rates) if key.startswith("tower.")]
        is_frozen = all(key.startswith("tower.projector.") for key in in_tower)
        self.reuses_features = is_frozen and vars(type(self)).get("keeps_pixels", False)
        self.estimate = flop_estimate(source, config)

    @cached_property
    def inputs(self) -> ChatInputs:
        return self.source.location.family.inputs(self.source.location.files, self.config.data)

    def encoder(self, training: bool) -> ChatTaskEncoder:
        return ChatTaskEncoder(self.inputs, self.config.data.seq_length, augment=training)

    def loader(self, data: Data, dp_rank: int, dp_size: int) -> StepLoader[FlatBatch]:
        return training_loader(data, self._encoder_for(data, "train"), self.config, self.cost, dp_rank, dp_size)

    def validation(self, data: Data, dp_rank: int, dp_size: int) -> Mapping[str, BatchLoader[FlatBatch]]:
        return validation_loaders(data, self._encoder_for(data, "val"), self.config, dp_rank, dp_size)

    def micro_batch(self, batch: FlatBatch | None) -> MicroBatch:
        if batch is None:
            zero = torch.zeros(1, dtype=torch.long)
            blank = TokenRun([1], zero, zero + IGNORED, zero.expand(3, 1), zero - 1)
            return MicroBatch(Description(blank, {}), {}, samples=0, tokens=0, labelled=0, flops=0.0)
        run, grids, pixels = batch.run, {}, {}
        media = (("images", batch.images, batch.image_patches), ("videos", batch.videos, batch.video_patches))
        for name, visuals, patches in media:
            if visuals:
                grids[name], pixels[name] = frame_grids(visuals), patches
        frames = frame_grids(batch.images + batch.videos)
        features = sum(self.source.architecture.tower.frame_tokens(*grid) for grid in frames)
        placeholders = sum(visual.tokens for visual in batch.images + batch.videos)
        assert features == placeholders, f"{placeholders} placeholders for {features} features in {batch.keys}"
        reused = pixels if self.reuses_features else ()
        digests = {name: Frames(pixels[name], grids[name]).compute_digests() for name in reused}
        return replace(self.described(Description(run, grids, digests=digests), pixels), owners=batch.owners())

    def dearest_micro_batch(self) -> MicroBatch:
        """Samples of full length, in which every token has a label and as many as can be are of the largest images."""
        tower, rows = self.source.architecture.tower, self.config.train.micro_batch_size or 1
        places = torch.arange(rows * (length := self.config.data.seq_length))
        most = image_tokens(tower, self.config) if self.source.lacks_inputs else self.inputs.most_frame_tokens()
        frames = tower.dearest_frames(length, most or length) * rows
        features = sum(tower.frame_tokens(*frame) for frame in frames)
        # numpy's zeros take no memory until they are read, and a plan only asks for their sizes.
        patches = torch.from_numpy(np.zeros((sum(map(math.prod, frames)), tower.channels * tower.patch**2), np.uint8))
        feature_rows, zeros = places.where(places < features, -1), torch.zeros_like(places)
        run = TokenRun([length] * rows, zeros, zeros, (places % length).expand(3, -1), feature_rows)
        description = replace(self.micro_batch(None).description, run=run, grids={"images": frames})
        return self.described(description, {"images": patches})

    def smaller(self, micro_batch: MicroBatch) -> MicroBatch:
        """Its first sample, unless that lacks labels or would leave the tower out. A subclass may hold more."""
        if type(self) is not ChatTask:
            return micro_batch
        run, grids = micro_batch.description.run.first_sample(), micro_batch.description.grids
        features, images = int((run.feature_rows >= 0).sum()), grids.get("images", [])
        if "videos" in grids or (images and not features) or (run.targets < 0).all():
            return micro_batch
        ends = itertools.accumulate((self.source.architecture.tower.frame_tokens(*grid) for grid in images), initial=0)
        own = images[: list(ends).index(features)]
        pixels = {name: patches[: sum(map(math.prod, own))] for name, patches in micro_batch.pixels.items()}
        return self.described(Description(run, dict.fromkeys(grids, own)), pixels)

    def described(self, description: Description, pixels: dict[str, torch.Tensor]) -> MicroBatch:
        """A micro-batch, with the counts and sizes that follow from these."""
        run, frames = description.run, [grid for grids in description.grids.values() for grid in grids]
        labelled = int((run.targets != IGNORED).sum())
        return MicroBatch(
            description,
            pixels,
            samples=len(run.lengths),
            tokens=len(run.tokens),
            labelled=labelled,
            flops=self.estimate(run.lengths, labelled, frames),
            lengths=tuple(run.lengths),
            frames=tuple(frames),
            digests=sum(description.digests.values(), ()),
        )

    def build_model(self, groups: Groups, chunk: int) -> torch.nn.Module:
        family = self.source.location.family
        return family.build_stage(self.source.architecture, groups, chunk, self.inputs, self.config)

    def forward(self, model: torch.nn.Module, micro_batch: MicroBatch, groups: Groups) -> torch.Tensor | Losses:
        share, media = self.model_inputs(micro_batch, groups)
        output = model(share, media)
        return self.loss(output, share) if output.ndim == 1 else output  # earlier stages give hidden states

    def loss(self, losses: torch.Tensor, share: RankShare) -> torch.Tensor | Losses:
        """For a subclass to change. It gets the weighted cross-entropy of each label on this rank of the last stage.

        The result has one entry for each of them too. `share` has their `label_samples` and `label_weights`.
        """
        return losses

    def model_inputs(self, micro_batch: MicroBatch, groups: Groups) -> tuple[RankShare, list[Frames]]:
        description: Description = micro_batch.description
        grids, digests = description.grids, description.digests
        media = [Frames(patches, grids[name], digests.get(name, ())) for name, patches in micro_batch.pixels.items()]
        return rank_share(description.run, groups), media

    def export_patches(self) -> Patches:
        return self.inputs.export_patches()

    def learnt_patches(self, counts: Mapping[str, int]) -> Patches:
        return learnt_patches(self.inputs, counts)

    def _encoder_for(self, data: Data, split: str) -> ChatTaskEncoder:
        encoder = self.encoder(training=split == "train")
        if (named := self.config.model.chat_template) and encoder.template_fault:  # or the export would carry it
            raise UserError(f"model.chat_template={named} cannot be used: {encoder.template_fault}.")
        encoder.check_template(lambda: open_dataset(data, split, replace(self.config.data, resampling=False)))
        return encoder

    def cost(self, sample: TokenizedSample) -> float:
        """By which pieces are shared out over the ranks."""
        frames = frame_grids([visual for _, visual in sample.spans])
        return self.estimate([sample.length], int(sample.labelled[1:].sum()), frames)

    def _check_inputs_fit_model(self) -> None:
        """Under tensor parallelism a token beyond the table would silently get zeros."""
        architecture, files = self.source.architecture, self.source.location.files
        highest = self.source.location.family.highest_id(self.inputs.tokenizer)
        if highest >= architecture.decoder.vocab:
            raise UserError(
                f"In {files}, the tokenizer has ids up to {highest}, but config.json has "
                f"vocab_size={architecture.decoder.vocab}. Resize the model's embeddings, or use its own tokenizer."
            )
