"""The options of the one model that covers every variant. config.json stores them under `design`."""

from dataclasses import dataclass, fields
from typing import Any

from megatron_patch.config.regions import Mixer, Projector, ProjectorNorm, RegionsConfig, SamTokens
from megatron_patch.errors import UserError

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
