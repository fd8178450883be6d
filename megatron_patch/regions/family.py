"""The family of region captioners. SAM's tensors keep their names, and the others have the original code's."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from megatron_patch.checkpoint.mapping import rename
from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.errors import UserError
from megatron_patch.models.common.mapping import Mapping, prefixed
from megatron_patch.models.decoders import decoder_for
from megatron_patch.models.family import Family
from megatron_patch.regions.config import (
    CaptionerArchitecture,
    CaptionerConfig,
    read_architecture,
    read_config,
    read_tokenizer,
)
from megatron_patch.regions.front import Front

if TYPE_CHECKING:
    from megatron_patch.models.source import ModelSource

FRONT = "tower."  #: the start of its Megatron keys
LANGUAGE = "language_model."  #: the start of its stored names
#: By child of the front, the start of the stored names.
STORED = {
    "sam": "",
    "encoder": "encoder.",
    "neck": "neck.",
    "mixer": "mask_decoder.additional_transformer.",
    "caption_tokens": "mask_decoder.caption_tokens.",
    "task_tokens": "task_tokens.",
    "projector": "language_project.",
}
PARTS = {
    "sam.": "sam",
    "sam.shared_image_embedding.": "positions",  # random frequencies, which SAM itself never trained
    "sam.prompt_encoder.shared_embedding.": "positions",
    "neck.": "neck",
    "mixer.": "mixer",
    "caption_tokens.": "mixer",
    "task_tokens.": "task_tokens",
    "projector.": "language_project",  # a `projector` would rest beside an adapter, but this one starts random
}
SAM_TOWER = {"sam.vision_encoder.": "tower", "sam.vision_encoder.neck.": "sam"}  #: unless another encoder is the tower
FROZEN = ("tower", "sam", "positions", "embeddings", "decoder", "head")


class RegionCaptioners(Family):
    """The region task builds their stages itself."""

    task = "regions"
    vision_types = ("sam",)
    vision_hint = "a SAM for a region captioner"

    def read_config(self, files: Path) -> CaptionerConfig:
        return read_config(files)

    def read_architecture(self, config: CaptionerConfig) -> CaptionerArchitecture:
        return read_architecture(config)

    def build_mapping(self, architecture: CaptionerArchitecture) -> Mapping:
        config = architecture.config
        with torch.device("meta"):
            front = Front(config, pretrained_on="meta")
        decoder = decoder_for(config.text_config.model_type)
        rules = [rename(FRONT + key, stored_name(key), tuple(value.shape)) for key, value in front.named_parameters()]
        parts = PARTS if config.encoder_config else PARTS | SAM_TOWER
        return Mapping(
            rules + prefixed(decoder.rules(architecture.decoder), LANGUAGE),
            embedding=LANGUAGE + decoder.embedding,
            usual_name=str,
            head=LANGUAGE + decoder.head,
            parts={FRONT + key: part for key, part in parts.items()},
            frozen=FROZEN,
        )

    def build_inputs(self, files: Path, data: DataConfig) -> NoReturn:
        raise UserError(f"{files} captions regions and does not chat. Use `megatron-patch caption`.")

    def tokenizer(self, files: Path) -> Any:
        return read_tokenizer(files, read_config(files).text_config)

    def keep_first_layers(self, config: Any, layers: int) -> NoReturn:
        raise UserError("transformers has no model for the regions task to compare with. Give a chat model.")

    def assemble(self, config: Config) -> "ModelSource":
        from megatron_patch.regions.assembly import assemble

        return assemble(config)


def stored_name(key: str) -> str:
    """For a parameter of the front."""
    child, _, rest = key.partition(".")
    return STORED[child] + rest
