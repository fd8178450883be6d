"""What a plugin builds a family from. These names are public, and provisional like `Family` itself.

`Tower` and `ViT` import Megatron. Import them inside `build_tower`, so that a loader alone never needs it.

`read_architecture` returns `Architecture(decoder, tower)`. The first is `decoder_for(name).read_shape(...)`, for
`llama`, `qwen2`, `qwen3`, `phi3`, `internlm2` or `gpt2`. The second is usually
`ViTShape.from_config(config.vision_config, side=..., out_hidden=...)`: the patches along a tile's edge, and the
decoder's width. Its other defaults, like those of `ViTNames`, fit SigLIP. `used_layers` stops at a selected layer,
`merge` joins each square of patches into one token, and `final_norm` follows the blocks.

In `build_mapping`, `vit_rules` and the decoder's `rules` cover the shared modules; `linear_rules`, `norm_rules` and
`module_rules` cover yours, whose keys start with `tower.`. `usual_name` turns a name in any file or loaded model into
the one in the rules. A tensor without a rule is refused as one that the model "has no place for". One that never runs
still needs a module, a rule and the part `UNUSED`.

`build_tower` returns a `ViT` with a `projector`. Override `embed` to change the blocks' input. Plain torch modules
before or after the blocks are whole on each tensor-parallel rank, and get the right gradients. Give them
`self.config.params_dtype`; their values are loaded later.

`build_inputs` returns a `ChatInputs`. Its `media_marks` give the kind of medium for each text that the template writes,
and its `start_ids` may name tokens such as Llama's `<s>`. `pixel_mean` and `pixel_std` are for each colour, in levels
from 0 to 255. `patch_format` says how patches become transformers' arguments again, and is usually `TileFormat(patch
size, frames per patch, mean, std, patches=..., merge=...)`. `media_plans` yields a list with a `Visual` for each
medium: its size, patch grid and tokens, before any decoding. Further, smaller lists are tried if the sample is too
long, and `Skip` leaves the sample out. `frames` stay uint8, since the tower normalises, and `write_patches` cuts them
with `patchify`.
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
