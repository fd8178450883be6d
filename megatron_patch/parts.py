"""What a plugin builds a family from. These names are public, and provisional like `Family` itself.

`Tower` and `ViT` import Megatron. Import them inside `build_tower`, so that a loader alone never needs it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megatron_patch.data.media.patch_format import PatchFormat, TileFormat
from megatron_patch.data.media.pixels import load_frames, patchify
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.models.common.architecture import Architecture, TowerShape, ViTShape
from megatron_patch.models.common.mapping import (
    UNUSED,
    LayerNames,
    Mapping,
    ViTNames,
    linear_rules,
    module_rules,
    norm_rules,
    prefixed,
    unused_blocks,
    vit_rules,
)
from megatron_patch.models.common.processor import pixel_statistics, reading_files
from megatron_patch.models.decoders import decoder_for, refuse

if TYPE_CHECKING:
    from megatron_patch.models.common.tower import Tower, ViT

__all__ = [  # noqa: RUF022
    # Sizes
    "Architecture",
    "TowerShape",
    "ViTShape",
    "decoder_for",
    "refuse",
    # Tensors
    "LayerNames",
    "Mapping",
    "UNUSED",
    "ViTNames",
    "linear_rules",
    "module_rules",
    "norm_rules",
    "prefixed",
    "unused_blocks",
    "vit_rules",
    # Modules
    "Tower",
    "ViT",
    # Inputs
    "ImageEntry",
    "PatchFormat",
    "Skip",
    "TileFormat",
    "VideoEntry",
    "Visual",
    "load_frames",
    "patchify",
    "pixel_statistics",
    "reading_files",
]


def __getattr__(name: str) -> Any:
    if name in ("Tower", "ViT"):
        return getattr(importlib.import_module("megatron_patch.models.common.tower"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
