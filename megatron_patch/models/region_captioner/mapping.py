"""A region captioner's tensors. SAM's keep their own names, and the others have those of the original code."""

import torch

from megatron_patch.checkpoint.mapping import rename
from megatron_patch.models.common.mapping import Mapping, prefixed
from megatron_patch.models.decoders import decoder_for
from megatron_patch.models.region_captioner.config import CaptionerArchitecture
from megatron_patch.models.region_captioner.front import Front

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


def build_mapping(architecture: CaptionerArchitecture) -> Mapping:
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


def stored_name(key: str) -> str:
    """For a parameter of the front."""
    child, _, rest = key.partition(".")
    return STORED[child] + rest
