"""The `locator.*` keys. docs/locator.md describes them for users."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from megatron_patch.config.types import Amount, Count, Fraction
from megatron_patch.errors import UserError

Zoom = Annotated[float, Field(ge=1, allow_inf_nan=False)]


@dataclass
class LocatorConfig:
    # These four shape a new locator. A model that has one keeps it.
    encoder: str | None = None  #: an OWL-ViT detector; None takes the grid from the model's own tower
    query_size: Count | None = None  #: 512, or what the encoder's class head takes
    heat_width: Count | None = None  #: 256
    heat_heads: Count | None = None  #: 8

    names_per_image: Count = 3
    max_boxes: Count = 100  #: per name
    skip_names: list[str] = field(default_factory=list)  #: shell patterns of categories that are never asked for
    zooms: list[Zoom] = field(default_factory=lambda: [1.0, 1.0, 2.0, 4.0])  #: one is drawn for each category asked
    absent: Fraction = 0.2  #: the share of such questions that look away from the object, or for one not there
    mask_side: Count = 1024  #: masks with a longer side are scaled down to it

    # The answer's cross-entropy has the weight 1.
    bce_weight: Amount = 2.0
    dice_weight: Amount = 0.5
    focal_weight: Amount = 0.2
    l1_weight: Amount = 0.5
    giou_weight: Amount = 0.2

    def validate(self) -> None:
        if not self.zooms:
            raise UserError("locator.zooms is empty. Use [1] to train on whole images only.")
        if self.encoder and self.query_size:
            raise UserError("locator.query_size cannot be set with locator.encoder, whose class head fixes it.")
