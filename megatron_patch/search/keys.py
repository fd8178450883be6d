"""The `locator.*` keys."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from pydantic import Field

from megatron_patch.config import keys
from megatron_patch.config.keys import Amount, Count, Fraction, Keys
from megatron_patch.errors import UserError

Zoom = Annotated[float, Field(ge=1, allow_inf_nan=False)]


key = partial(keys.key, affects="rows")


@dataclass
class LocatorConfig(Keys):
    """The first four shape a new locator. A model that has one keeps it."""

    section = "locator"

    encoder: str | None = key(
        None, "An OWL-ViT detector. By default the grid comes from the model's own tower.", traits=("path",)
    )
    query_size: Count | None = key(None, "The width of the detector's query. By default 512; OWL-ViT fixes its own.")
    heat_width: Count | None = key(None, "The heat-map decoder's width. By default 256.")
    heat_heads: Count | None = key(None, "The heat-map decoder's attention heads. By default 8.")
    names_per_image: Count = key(3, "The most names drawn from an image in each pass.")
    max_boxes: Count = key(100, "Per name, in training. More are drawn from, and counted as `boxes_over_limit`.")
    skip_names: list[str] = key([], "Categories that are never asked for, as patterns such as wall-*.")
    zooms: list[Zoom] = key(
        [1.0, 1.0, 2.0, 4.0], "One is drawn for each category asked. At 4, the crop is a quarter of the image each way."
    )
    absent: Fraction = key(
        0.2, "The share of those questions whose crop is on another object, or whose name is not in the image."
    )
    mask_side: Count = key(1024, "A mask with a longer side is scaled down to it.")
    bce_weight: Amount = key(
        2.0, "Of the heat map's binary cross-entropy. The answer's cross-entropy has the weight 1."
    )
    dice_weight: Amount = key(0.5, "Of the heat map's Dice loss, for masks that are not empty.")
    focal_weight: Amount = key(0.2, "Of the focal loss, summed over the cells.")
    l1_weight: Amount = key(0.5, "Of the matched boxes' L1 distance.")
    giou_weight: Amount = key(0.2, "Of the matched boxes' 1 - GIoU.")

    @classmethod
    def refusal(cls, name: str, user: str) -> str:
        return f"The locator keys have no effect on {user}. Set train.task=search, or remove them."

    def validate(self) -> None:
        if not self.zooms:
            raise UserError("locator.zooms is empty. Use [1] to train on whole images only.")
        if self.encoder and self.query_size:
            raise UserError("locator.query_size cannot be set with locator.encoder, whose class head fixes it.")
