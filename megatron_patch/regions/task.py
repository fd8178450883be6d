"""The region task, as the training loop sees it, and the keys that it cannot honour."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import cast

import torch

from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.loader import BatchLoader, StepLoader
from megatron_patch.errors import UserError
from megatron_patch.models.common.labels import IGNORED, TokenRun
from megatron_patch.models.common.sequence import rank_share
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.regions.config import CaptionerArchitecture, CaptionerConfig, caption_room, read_tokenizer
from megatron_patch.regions.encoder import RegionBatch, RegionEncoder, RegionSample, ShownRegion, View
from megatron_patch.regions.keys import TASKS, UNCUT_CAPTION_TOKENS, RegionsConfig, given_options
from megatron_patch.regions.model import RECOMPUTED_REGIONS, Prompts, RegionCaptioner
from megatron_patch.runtime.groups import Groups
from megatron_patch.tasks.base import MicroBatch, Task
from megatron_patch.tasks.loaders import training_loader, validation_loaders


@dataclass(frozen=True)
class Description:
    run: TokenRun
    prompts: Prompts


class RegionTask(Task):
    def __init__(self, source: ModelSource, config: Config) -> None:
        self.source, self.config, self.keys = source, config, RegionsConfig.of(config)
        self.architecture = cast(CaptionerArchitecture, source.architecture)
        self.model = self.architecture.config
        check_run(source, self.model, config)
        self.tokenizer = read_tokenizer(source.location.files, self.model.text_config)

    def loader(self, data: Data, dp_rank: int, dp_size: int) -> StepLoader[RegionBatch]:
        encoder = self._encoder(training=True)
        return training_loader(data, encoder, self._by_image(), lambda each: self._flops([each]), dp_rank, dp_size)

    def validation(self, data: Data, dp_rank: int, dp_size: int) -> Mapping[str, BatchLoader[RegionBatch]]:
        return validation_loaders(data, self._encoder(training=False), self._by_image(), dp_rank, dp_size)

    def _by_image(self) -> Config:
        """An image's memory does not show in its captions' tokens, so rows are neither packed nor joined by those."""
        train = replace(self.config.train, micro_batch_size=self.config.train.micro_batch_size or 1)
        return replace(self.config, train=train, data=replace(self.config.data, packing=False))

    def micro_batch(self, batch: RegionBatch | None) -> MicroBatch:
        samples = batch.samples if batch else []
        images = {"images": batch.images} if batch and samples else {}
        regions = [(number, sample, region) for number, sample in enumerate(samples) for region in sample.regions]
        cached = images.get("images", ()) if self.keys.cached_images else ()
        prompts = Prompts(
            sizes=[sample.view.size for sample in samples],
            digests=[_digest(image, sample) for image, sample in zip(cached, samples, strict=False)],
            image_of=torch.tensor([number for number, _, _ in regions], dtype=torch.long),
            boxes=torch.tensor([region.box for _, _, region in regions], dtype=torch.float32),
            tasks=torch.tensor([TASKS.index(sample.task) for _, sample, _ in regions], dtype=torch.long),
        )
        texts = [region.ids for _, _, region in regions for _ in range(self.model.heads)]
        run = _token_run(texts, self.model.design.prefix_length)
        own, own_images = (math.ceil(len(each) / self.config.parallel.tensor) for each in (regions, samples))
        encoding = own_images * self.architecture.encoding_values()  # an upper bound, since it is freed earlier
        return MicroBatch(
            Description(run, prompts),
            images,
            samples=len(samples),
            tokens=sum(run.lengths) if texts else 0,
            labelled=sum(map(len, texts)),
            flops=self._flops(samples),
            kept_values=encoding + min(own, RECOMPUTED_REGIONS) * self.architecture.kept_values(),
            recomputable_values=max(own - RECOMPUTED_REGIONS, 0) * self.architecture.kept_values(),
            owners=tuple(number for number, _, _ in regions for _ in range(self.model.heads)),
        )

    def dearest_micro_batch(self) -> MicroBatch:
        """Images with all their regions, and captions as long as the export will write."""
        side, images = self.model.image_size, self.config.train.micro_batch_size or 1
        region = ShownRegion("", (0, 0, side, side), "", (0,) * self._most_caption_tokens(), False, False)
        view = View(side, (side, side), (side, side))
        sample = RegionSample("", view, TASKS[0], (region,) * self.keys.per_image, {})
        return self.micro_batch(RegionBatch(torch.zeros(images, 3, side, side, dtype=torch.uint8), [sample] * images))

    def build_model(self, groups: Groups, chunk: int) -> torch.nn.Module:
        stage = RegionCaptioner(self.architecture, groups, chunk, self.keys.cached_images)
        if stage.post_process:
            stage.output_layer.smoothing = self.keys.label_smoothing
        return stage

    def forward(self, model: torch.nn.Module, micro_batch: MicroBatch, groups: Groups) -> torch.Tensor:
        description: Description = micro_batch.description
        return model(rank_share(description.run, groups), micro_batch.pixels.get("images"), description.prompts)

    def export_patches(self) -> Patches:
        return {"config.json": {"max_caption_tokens": self._most_caption_tokens()}}

    def _most_caption_tokens(self) -> int:
        return self.keys.max_tokens or min(caption_room(self.model, self.config), UNCUT_CAPTION_TOKENS)

    def _encoder(self, training: bool) -> RegionEncoder:
        regions = replace(self.keys, max_tokens=caption_room(self.model, self.config))
        return RegionEncoder(self.tokenizer, self.model.image_size, regions, training=training)

    def _flops(self, samples: list[RegionSample]) -> float:
        lengths = [len(region.ids) for sample in samples for region in sample.regions]
        return self.architecture.flops(len(samples), lengths)


def _token_run(texts: list[tuple[int, ...]], prefix: int) -> TokenRun:
    """Each text after its prefix, whose last position predicts the first token. With none, one blank token."""
    tokens = [token for ids in texts for token in (*[0] * prefix, *ids[:-1])] or [0]
    targets = [token for ids in texts for token in (*[IGNORED] * (prefix - 1), *ids)] or [IGNORED]
    lengths = [prefix + len(ids) - 1 for ids in texts] or [1]
    positions = torch.cat([torch.arange(length) for length in lengths])
    in_prefix = positions < (prefix if texts else 0)
    feature_rows = torch.where(in_prefix, in_prefix.cumsum(0) - 1, -1)
    return TokenRun(lengths, torch.tensor(tokens), torch.tensor(targets), positions[None], feature_rows)


def _digest(image: torch.Tensor, sample: RegionSample) -> bytes:
    return hashlib.blake2b(image.numpy().data).digest() + repr(sample.view.size).encode()


#: The others shape chat samples.
_DATA_KEYS = {
    "path",
    "shuffle",
    "bit_depth",
    "packing",
    "seq_length",
    "val_fraction",
    "workers",
    "max_skipped",
    "keep_whitespace",  # any run of an earlier release has it
    "balance",
    "streams",
    "resampling",
    "added",
}


def check_run(source: ModelSource, model: CaptionerConfig, config: Config) -> None:
    if config.parallel.context > 1:
        raise UserError("A region's caption is too short to split over ranks. Set parallel.context=1.")
    defaults = asdict(DataConfig())
    for key, value in asdict(config.data).items():
        if key not in _DATA_KEYS and value != defaults[key]:
            raise UserError(f"data.{key} does not apply to region captioning. Remove the key.")
    _check_design(model, config)
    caption_room(model, config)
    if RegionsConfig.of(config).cached_images:
        backbone = "tower.encoder." if model.encoder_config else "tower.sam.vision_encoder."
        if any(key.startswith(backbone) for key in plan_tuning(source, config).trained):
            raise UserError("The image encoder trains, so its results cannot be cached. Set regions.cached_images=0.")


def _check_design(model: CaptionerConfig, config: Config) -> None:
    remedy = "Remove the key, or build a new model from model.vision and model.language."
    if RegionsConfig.of(config).encoder and config.model.path:
        raise UserError(f"regions.encoder cannot change the encoder of {config.model.path}. {remedy}")
    for key, value in given_options(RegionsConfig.of(config)).items():
        if value != (stored := getattr(model.design, key)):
            raise UserError(f"regions.{key}={value}, but the model was built with {stored}. {remedy}")
