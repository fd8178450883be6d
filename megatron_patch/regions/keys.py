"""The `regions.*` keys, and the design of a model that they choose. config.json stores that under `design`."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal

from megatron_patch.config import keys
from megatron_patch.config.keys import Count, Fraction, Keys, Positive, Whole
from megatron_patch.errors import UserError

Mixer = Literal["sam", "split", "roi_pool"]
SamTokens = Literal["output", "input"]
Projector = Literal["linear", "mlp"]
ProjectorNorm = Literal["none", "pre_norm", "post_norm"]

#: How far a model that was trained without `max_tokens` writes by default.
UNCUT_CAPTION_TOKENS = 256


key = partial(keys.key, affects="rows")


@dataclass
class RegionsConfig(Keys):
    """Those up to `encoder` design a new model. One that exists keeps its design."""

    section = "regions"

    mixer: Mixer | None = key(
        None, "`sam` by default. `split` bypasses SAM's decoder. `roi_pool` has no mixer, and takes only boxes."
    )
    mixer_layers: Count | None = key(None, "2 by default.")
    sam_tokens: SamTokens | None = key(None, "Which tokens of SAM's decoder the mixer sees. By default `output`.")
    direct_decoding: bool | None = key(
        None, "SAM's mask tokens stand in for caption tokens, which gives one text for each mask."
    )
    caption_tokens: Count | None = key(None, "For each head. 1 by default.")
    caption_heads: Count | None = key(
        None, "Groups of caption tokens, mixed together and decoded apart. All learn the same text. 1 by default."
    )
    task_tokens: Whole | None = key(None, "For each of `recognition` and `caption`. 6 by default.")
    projector: Projector | None = key(None, "`linear` by default. `mlp` is three linear layers with GELU.")
    projector_norm: ProjectorNorm | None = key(
        None, "A LayerNorm before or after each of the projector's linear layers. By default `none`."
    )
    encoder: str | None = key(
        None,
        "A CLIP, SigLIP, DINOv2, ViT or MAE whose features the mixer gets. The masks still come from SAM.",
        traits=("path",),
    )
    task: Literal["caption", "recognition"] | None = key(None, "For all samples. By default each sample's own.")
    per_image: Count = key(64, "The most regions of an image in a step.")
    max_tokens: Count | None = key(
        None, "A longer text is cut, and gets no end token. By default as many as fit.", earlier_default=18
    )
    label_smoothing: Fraction = key(0.1, "It also applies to the validation loss, and keeps the loss above 0.")
    jitter: bool = key(
        False, "A random flip, scale and crop. Texts are not flipped, so leave it off if they say left and right."
    )
    min_scale: Positive = key(0.1, "The jitter's least length for the longer side, as a share of SAM's square.")
    max_scale: Positive = key(2.0, "The jitter's greatest length for the longer side.")
    cached_images: Whole = key(
        0, "How many encodings each rank keeps, at 4 MiB each in fp32. Needs a frozen encoder and no jitter."
    )

    @classmethod
    def refusal(cls, name: str, user: str) -> str:
        return f"The regions keys have no effect on {user}. Give a SAM as model.vision, or remove them."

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


TASKS = ("recognition", "caption")  #: in the order of their tokens
ROI_SIDE = 6


@dataclass(frozen=True)
class Design:
    mixer: Mixer = "sam"
    mixer_layers: int = 2
    sam_tokens: SamTokens = "output"
    direct_decoding: bool = False
    caption_tokens: int = 1
    caption_heads: int = 1
    task_tokens: int = 6
    projector: Projector = "linear"
    projector_norm: ProjectorNorm = "none"

    def heads(self, masks: int) -> int:
        """The texts that a region gets, when SAM gives it this many masks."""
        return masks if self.direct_decoding else self.caption_heads

    @property
    def prefix_length(self) -> int:
        """The tokens before each text."""
        return self.task_tokens + (ROI_SIDE**2 if self.mixer == "roi_pool" else self.caption_tokens)


def given_options(config: RegionsConfig) -> dict[str, Any]:
    values = {option.name: getattr(config, option.name) for option in fields(Design)}
    return {name: value for name, value in values.items() if value is not None}


def new_design(config: RegionsConfig) -> Design:
    """Refuses an option that another one leaves without effect."""
    design = Design(**given_options(config))
    through_sam, learned = ("sam_tokens", "direct_decoding"), ("caption_tokens", "caption_heads")
    unused = {
        "mixer=roi_pool": (design.mixer == "roi_pool", ("mixer_layers", *through_sam, *learned)),
        "mixer=split": (design.mixer == "split", through_sam),
        "direct_decoding=true": (design.direct_decoding, learned),
    }
    for cause, (applies, names) in unused.items():
        for name in names if applies else ():
            if getattr(design, name) != getattr(Design, name):
                raise UserError(f"regions.{name} has no effect with regions.{cause}. Set it to null.")
    return design
