"""The `data.*` keys."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from megatron_patch.errors import UserError

#: Only families that cut images into tiles have these.
TILE_KEYS = (
    "max_tiles",
    "min_tiles",
    "thumbnail",
    "pad_to_square",
    "normalize",
    "augment",
    "conversation_style",
    "video_min_frames",
)


@dataclass
class DataConfig:
    path: str | None = None  #: an Energon dataset or metadataset, WebDataset tars, or an annotation file
    shuffle: bool = True
    packing: bool = False
    packing_buffer: int = 128  #: how many rows' worth of tokens are packed at a time
    seq_length: int = 4096  #: the most tokens in one row
    val_fraction: float = 0.0  #: held out when `path` is an annotation file
    workers: int = 2  #: loader processes per data-parallel rank
    max_pixels: int | None = None  #: per image; None takes the checkpoint's setting and shrinks it to fit a row
    video_max_pixels: int | None = None  #: per frame; None is as for images, and at most `max_pixels`
    video_max_frames: int | None = None  #: per video; None takes the checkpoint's setting and shrinks it to fit a row
    video_fps: float | None = None  #: frames sampled per second; None takes the checkpoint's setting, or else 2
    max_skipped: float = 0.05  #: the share of samples that may be skipped before the run stops
    decode: str = "exact"  #: or "fast", which lets the decoder scale large JPEGs down
    balance: bool = True  #: deals each step's rows to the ranks and micro-batches by their estimated cost
    swap_red_blue: bool | None = None  #: required for Pai-Megatron-Patch's shards
    streams: int | None = None  #: fixed for a run's life; None gives one per row of the global batch
    resampling: bool = False  #: draws the datasets of a meta file by the square roots of their sizes
    max_tiles: int | None = None  #: not counting the whole view; None takes the checkpoint's, and shrinks to fit a row
    # For InternVL. None takes the checkpoint's setting.
    min_tiles: int | None = None
    thumbnail: bool | None = None  #: adds the whole image after its tiles
    pad_to_square: bool | None = None  #: for pictures that are not tiled
    normalize: str | None = None  #: imagenet, clip or siglip
    augment: bool | None = None  #: with a JPEG round trip; None is off
    conversation_style: str | None = None
    video_min_frames: int | None = None

    def validate(self) -> None:
        lowest = {
            "seq_length": 2,
            "workers": 0,
            "packing_buffer": 1,
            "max_pixels": 1,
            "video_max_pixels": 1,
            "video_max_frames": 1,
            "streams": 1,
            "max_tiles": 1,
            "min_tiles": 1,
            "video_min_frames": 1,
        }
        for key, minimum in lowest.items():
            value = getattr(self, key)
            if value is not None and value < minimum:
                raise UserError(f"data.{key} must be at least {minimum}, not {value}.")
        if self.video_fps is not None and not 0 < self.video_fps < math.inf:
            raise UserError(f"data.video_fps must be above 0, not {self.video_fps}.")
        if not 0 <= self.val_fraction < 1:
            raise UserError(f"data.val_fraction must be at least 0 and below 1, not {self.val_fraction}.")
        if not 0 <= self.max_skipped <= 1:
            raise UserError(f"data.max_skipped is a share from 0 to 1, not {self.max_skipped}.")
        if self.decode not in ("exact", "fast"):
            raise UserError(f"data.decode={self.decode} is not available. Use exact or fast.")

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """Stops at the first of these keys that is set."""
        for key in keys:
            if getattr(self, key) is not None:
                raise UserError(f"data.{key} cannot be used: {reason}.")
