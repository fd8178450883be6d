"""What locator.json holds: enough to build a locator without its weights."""

import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError, with_config

from megatron_patch.config.keys import Count, Positive, Whole
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, write_json

FILE = "locator.json"
FORMAT = 1
TOKEN = "[LOC]"
SIZE_KEYS = ("encoder", "query_size", "heat_width", "heat_heads")  #: the `locator.*` keys that it stores


def as_stored[T](value: T) -> T | str:
    """Exports hold this file, so an absolute path leaves only its end, and a checksum that tells it from others."""
    if isinstance(value, str) and Path(value).is_absolute():
        return f"{Path(value).name} ({zlib.crc32(bytes(Path(value))):08x})"
    return value


@with_config({"extra": "forbid"})
@dataclass(frozen=True, kw_only=True)
class OwlShape:
    """Keys of transformers' OwlViTVisionConfig."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    image_size: Count
    patch_size: Count
    hidden_act: str
    layer_norm_eps: Positive

    def __post_init__(self) -> None:
        from transformers.activations import ACT2CLS

        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads does not divide hidden_size")
        if self.hidden_act not in ACT2CLS:
            raise ValueError(f"hidden_act {self.hidden_act} is unknown")


@with_config({"extra": "forbid"})
@dataclass(frozen=True, kw_only=True)
class LocatorShape:
    token_id: Whole
    hidden: Count  #: the decoder's width
    by_columns: bool = False  #: whether the model's tower gives a tile's tokens column by column
    query_size: Count = 512
    heat_width: Count = 256
    heat_heads: Count = 8
    encoder: str | None = None  #: where the OWL-ViT came from; its weights are stored with the locator's
    encoder_config: OwlShape | None = None

    def __post_init__(self) -> None:
        # Cross-attention works at half the width, and the upscaler ends at an eighth of it.
        if self.heat_width % 8 or self.heat_width % (2 * self.heat_heads):
            raise UserError(
                f"locator.heat_width={self.heat_width} must be a multiple of 8, and of twice "
                f"locator.heat_heads={self.heat_heads}."
            )

    @property
    def channels(self) -> int:
        """The width of one cell of the feature grid."""
        return self.encoder_config.hidden_size if self.encoder_config else self.hidden

    def kept_values(self, cells: int, mask_pixels: int) -> int:
        """About what one question keeps for the backward pass. `cells` are those of a grid from the model's tower."""
        encoding = 0
        if owl := self.encoder_config:
            cells = (owl.image_size // owl.patch_size) ** 2
            encoding = owl.num_hidden_layers * (8 * owl.hidden_size + 3 * owl.intermediate_size)
        heat = 50 * self.heat_width if mask_pixels else 0
        return cells * (encoding + 9 * self.channels + 9 * self.query_size + heat) + 8 * mask_pixels

    def write(self, files: Path) -> None:
        write_json(files / FILE, {"format": FORMAT, "token": TOKEN, **asdict(self)})


def read_shape(files: Path) -> LocatorShape:
    if not (files / FILE).is_file():
        raise UserError(f"{files} has no {FILE}, so it cannot locate things. Train one with train.task=search.")
    stored = read_json(files / FILE)
    if (version := stored.pop("format", None)) != FORMAT:
        raise UserError(f"{files / FILE} has format {version}, and this megatron-patch reads {FORMAT}. Upgrade it.")
    stored.pop("token", None)
    try:
        return TypeAdapter(LocatorShape).validate_python(stored)
    except ValidationError as error:
        raise UserError(
            f"{files / FILE} is damaged ({first_fault(error)}). Copy it again from the run that wrote it."
        ) from None


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return ": ".join([*map(str, fault["loc"]), fault["msg"]])
