"""The `regions.*` keys."""

from dataclasses import dataclass
from typing import Literal

from megatron_patch.config.types import Count, Fraction, Positive, Whole
from megatron_patch.errors import UserError

Mixer = Literal["sam", "split", "roi_pool"]
SamTokens = Literal["output", "input"]
Projector = Literal["linear", "mlp"]
ProjectorNorm = Literal["none", "pre_norm", "post_norm"]

#: How far a model that was trained without `max_tokens` writes by default.
UNCUT_CAPTION_TOKENS = 256


@dataclass
class RegionsConfig:
    # The model. None takes the checkpoint's value, or for a new model the default in its `Design`.
    mixer: Mixer | None = None
    mixer_layers: Count | None = None
    sam_tokens: SamTokens | None = None  #: which of its decoder's tokens the mixer sees
    direct_decoding: bool | None = None  #: SAM's mask tokens stand in for the caption tokens
    caption_tokens: Count | None = None
    caption_heads: Count | None = None
    task_tokens: Whole | None = None
    projector: Projector | None = None
    projector_norm: ProjectorNorm | None = None
    encoder: str | None = None  #: a vision transformer whose features the mixer gets instead of SAM's

    task: Literal["caption", "recognition"] | None = None  #: None takes each sample's own
    per_image: Count = 64  #: the most regions of an image in one training step
    max_tokens: Count | None = None  #: of a caption, without its end token; None is as many as fit the context
    label_smoothing: Fraction = 0.1
    jitter: bool = False
    min_scale: Positive = 0.1
    max_scale: Positive = 2.0
    cached_images: Whole = 0  #: how many images' encodings each rank keeps

    def validate(self) -> None:
        if self.min_scale > self.max_scale:
            raise UserError(f"regions.min_scale={self.min_scale} is above regions.max_scale={self.max_scale}.")
        if not self.jitter and (self.min_scale, self.max_scale) != (RegionsConfig.min_scale, RegionsConfig.max_scale):
            raise UserError(
                "regions.min_scale and regions.max_scale are the range of the jitter. Set regions.jitter=true."
            )
        if self.jitter and self.cached_images:
            raise UserError(
                "With regions.jitter no image comes twice, so none can be cached. Set regions.cached_images=0."
            )


#: What early releases wrote into the config.yaml of every run, whatever its task.
EARLY_DEFAULTS = RegionsConfig(max_tokens=18)
