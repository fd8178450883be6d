"""A family: transformers' `llava`, which is a CLIP tower, a projector of two layers, and Llama.

megatron-patch verify MODEL --plugin examples/plugins/llava.py parallel.tensor=2 parallel.pipeline=2
"""

import random
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Resampling
from transformers import AutoConfig, AutoProcessor

from megatron_patch import ChatInputs, Family, UserError, register_family
from megatron_patch.parts import (
    UNUSED,
    Architecture,
    ImageEntry,
    Mapping,
    Skip,
    TileFormat,
    VideoEntry,
    Visual,
    ViTNames,
    ViTShape,
    decoder_for,
    linear_rules,
    load_frames,
    norm_rules,
    patchify,
    pixel_statistics,
    prefixed,
    reading_files,
    refuse,
    unused_blocks,
    vit_rules,
)

LLAMA = decoder_for("llama")
VISION, PROJECTOR, TEXT = "model.vision_tower", "model.multi_modal_projector", "model.language_model"
EMBEDDING = f"{TEXT}.embed_tokens.weight"
#: The start of a tensor's name in released files, or as any transformers saves it -> in a loaded model
STORED_PREFIXES = {
    r"(model\.)?vision_tower(\.vision_model)?": VISION,
    r"(model\.)?multi_modal_projector": PROJECTOR,
    r"language_model\.lm_head": "lm_head",
    r"(model\.)?language_model(\.model)?": TEXT,
}


def usual_name(stored: str) -> str:
    for pattern, prefix in STORED_PREFIXES.items():
        if found := re.match(pattern, stored):
            return prefix + stored[found.end() :]
    return stored


@dataclass(frozen=True, kw_only=True)
class ClipShape(ViTShape):
    projector_bias: bool


def read_tower(config: Any) -> ClipShape:
    vision, layer = config.vision_config, config.vision_feature_layer
    refuse({f"a tower of type {vision.model_type}": vision.model_type != "clip_vision_model"})
    layers = vision.num_hidden_layers
    refuse(
        {
            f"vision_feature_layer={layer}": layer not in range(-layers - 1, layers + 1),  # also a list of layers
            f"a tower with hidden_act={vision.hidden_act}": vision.hidden_act not in ("quick_gelu", "gelu"),
            f"a tower with attention_dropout={vision.attention_dropout}": vision.attention_dropout,
            f"a tower with num_channels={vision.num_channels}": vision.num_channels != 3,
            f"image_size={vision.image_size} with patches that do not fill it": vision.image_size % vision.patch_size,
            f"projector_hidden_act={config.projector_hidden_act}": config.projector_hidden_act != "gelu",
        }
    )
    return ClipShape.from_config(
        vision,
        side=vision.image_size // vision.patch_size,
        out_hidden=config.text_config.hidden_size,
        used_layers=layer % (layers + 1),  # it indexes the embeddings, and then each block's output
        class_token=True,
        keeps_class_token=config.vision_feature_select_strategy == "full",
        patch_bias=False,
        projector_bias=config.multimodal_projector_bias,
    )


class Llava(Family):
    def read_architecture(self, config: Any) -> Architecture:
        text = config.text_config
        refuse({f"a language model of type {text.model_type}": text.model_type != "llama"})
        return Architecture(LLAMA.read_shape(text, tied=config.tie_word_embeddings), read_tower(config))

    def build_mapping(self, architecture: Architecture) -> Mapping:
        """Each rule joins a key, which is a parameter's path in our model, to its name in transformers."""
        tower = architecture.tower
        narrow, wide, bias = tower.hidden, tower.out_hidden, tower.projector_bias
        language = replace(LLAMA, embedding=EMBEDDING, layers=f"{TEXT}.layers", norm=f"{TEXT}.norm")
        rules = [
            *prefixed(vit_rules(tower, ViTNames()), f"{VISION}."),
            *norm_rules("tower.pre_norm", f"{VISION}.pre_layrnorm", tower),  # spelt so in CLIP
            *norm_rules("tower.post_norm", f"{VISION}.post_layernorm", tower),
            *linear_rules("tower.projector.first", f"{PROJECTOR}.linear_1", (wide, narrow), bias),
            *linear_rules("tower.projector.second", f"{PROJECTOR}.linear_2", (wide, wide), bias),
            *language.rules(architecture.decoder),
        ]
        # What never runs is stored and exported, and kept from the optimizer.
        return Mapping(rules, EMBEDDING, usual_name, parts=unused_blocks(tower) | {"tower.post_norm.": UNUSED})

    def build_tower(self, architecture: Architecture, groups: Any, inputs: ChatInputs, config: Any) -> torch.nn.Module:
        from megatron_patch.parts import ViT  # imports Megatron, which a loader does without

        class Clip(ViT):
            """Plain torch modules are whole on every tensor-parallel rank, and need nothing more."""

            def __init__(self, shape: ClipShape) -> None:
                super().__init__(shape, groups, inputs.pixel_mean, inputs.pixel_std)
                dtype, bias = self.config.params_dtype, shape.projector_bias
                self.pre_norm = torch.nn.LayerNorm(shape.hidden, shape.norm_eps, dtype=dtype)
                self.post_norm = torch.nn.LayerNorm(shape.hidden, shape.norm_eps, dtype=dtype)
                first = torch.nn.Linear(shape.hidden, shape.out_hidden, bias, dtype=dtype)
                second = torch.nn.Linear(shape.out_hidden, shape.out_hidden, bias, dtype=dtype)
                self.projector = torch.nn.Sequential(OrderedDict(first=first, gelu=torch.nn.GELU(), second=second))

            def embed(self, media: list[Any]) -> torch.Tensor:
                return self.pre_norm(super().embed(media))

        return Clip(architecture.tower)

    def build_inputs(self, files: Path, data: Any) -> ChatInputs:
        data.refuse(("max_pixels", "min_pixels", "max_tiles"), "LLaVA sees every image at one size. Remove the key")
        data.refuse(("video_max_pixels", "video_max_frames", "video_fps"), "LLaVA takes no video. Remove the key")
        return LlavaInputs(files, fast=data.decode == "fast")

    def keep_first_layers(self, config: Any, layers: int) -> None:
        config.vision_feature_layer = min(layers, read_tower(config).used_layers)
        super().keep_first_layers(config, layers)


class Cropped(Visual):
    """Boxes and points are written as shares of the central square, since the model sees nothing else."""

    def crop(self) -> tuple[int, int, int]:
        """The square's side, top and left in the resized image."""
        (height, width), side = self.size, min(self.size)
        return side, (height - side) // 2, (width - side) // 2

    def to_unit(self, x: float, y: float) -> tuple[float, float]:
        (height, width), (side, top, left) = self.size, self.crop()
        across, down = super().to_unit(x, y)
        shares = (across * width - left) / side, (down * height - top) / side
        if not all(0 <= share <= 1 for share in shares):
            raise Skip("cropped", "a box or point lies outside the central square, which is all that LLaVA sees")
        return shares

    def from_unit(self, x: float, y: float) -> tuple[float, float]:
        (height, width), (side, top, left) = self.size, self.crop()
        return super().from_unit((x * side + left) / width, (y * side + top) / height)


class LlavaInputs(ChatInputs):
    def __init__(self, folder: Path, fast: bool) -> None:
        super().__init__(folder)
        with reading_files(folder):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        tower = self._tower = read_tower(config)
        check_processor(folder, processor, tower)
        self.check_token(processor.image_token, "image_token_index", config.image_token_id)
        self._mark, self._fast = processor.image_token, fast

        self.media_marks = {self._mark: "image"}
        self.placeholder_ids = {"image": config.image_token_id}
        self.control_ids = frozenset([config.image_token_id])
        self.start_ids = tuple(self.tokenizer.encode(""))
        self.pixel_mean, self.pixel_std = pixel_statistics(processor.image_processor)
        self.patch_format = TileFormat(tower.patch, 1, self.pixel_mean, self.pixel_std, patches=tower.side, merge=1)

    def media_plans(
        self, entries: Sequence[ImageEntry | VideoEntry], settings: Any = None, rng: random.Random | None = None
    ) -> Iterator[list[Visual]]:
        """Only one plan: an image cannot shrink to make a sample fit."""
        yield [self._plan(entry) for entry in entries]

    def _plan(self, entry: ImageEntry | VideoEntry) -> Visual:
        if isinstance(entry, VideoEntry):
            raise Skip("no_video", "it has a video, and LLaVA takes only images")
        side, source = self._tower.side, (entry.height, entry.width)
        height, width = (side * self._tower.patch * edge // min(source) for edge in source)
        return Cropped(
            modality="image",
            members=(entry.member,),
            frame_indices=None,
            source_size=source,
            size=(height, width),
            grid=(1, side, side),
            tokens=self._tower.frame_tokens(side, side),
        )

    def lay_out(self, visual: Visual, in_document: bool = False) -> str:
        return self._mark

    def frames(self, visual: Cropped, members: Any) -> list[torch.Tensor]:
        (resized,) = load_frames(visual, members, self._fast)
        side, top, left = visual.crop()
        return [resized[:, top : top + side, left : left + side]]

    def write_patches(self, visual: Visual, frames: list[torch.Tensor], out: torch.Tensor) -> None:
        patchify(frames, self._tower.patch, merge_size=1, temporal_patch_size=1, out=out)


def check_processor(folder: Path, processor: Any, tower: ClipShape) -> None:
    """Otherwise a server would prepare other inputs than training did."""
    images, side = processor.image_processor, tower.side * tower.patch
    settings = {  # what the files have, and what this code does
        "do_resize": (images.do_resize, True),
        "size": (dict(images.size), {"shortest_edge": side}),
        "resample": (images.resample, Resampling.BICUBIC.value),
        "do_center_crop": (images.do_center_crop, True),
        "crop_size": (dict(images.crop_size or {}), {"height": side, "width": side}),
        "do_pad": (bool(images.do_pad), False),
        "patch_size": (processor.patch_size, tower.patch),
        "num_additional_image_tokens": (processor.num_additional_image_tokens, 1),
        "vision_feature_select_strategy": (
            processor.vision_feature_select_strategy or "full",
            "full" if tower.keeps_class_token else "default",
        ),
    }
    for name, (found, wanted) in settings.items():
        if found != wanted:
            raise UserError(f"In {folder}, the processor has {name}={found}. For this model, set it to {wanted}.")


register_family("llava", Llava)
