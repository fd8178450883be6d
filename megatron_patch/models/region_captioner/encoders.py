"""Vision transformers that can stand in for SAM's image encoder, behind a neck."""

import copy
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel, SamVisionConfig, logging
from transformers.models.sam.modeling_sam import SamVisionNeck

from megatron_patch.errors import UserError

ENCODER_TYPES = ("clip_vision_model", "siglip_vision_model", "dinov2", "vit", "vit_mae")


def load_encoder(folder: Path) -> tuple[Any, list[float], list[float]]:
    """With the mean and the spread of its colours. Of a model of images and text, only the half that sees."""
    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
        if config.model_type not in ENCODER_TYPES:
            raise UserError(
                f"regions.encoder has model_type {config.model_type}. Supported: {', '.join(ENCODER_TYPES)}."
            )
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        encoder, report = AutoModel.from_pretrained(folder, config=config, output_loading_info=True, **_options(config))
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise UserError(f"Cannot load regions.encoder from {folder}: {str(error).strip().splitlines()[0]}") from None
    if report["missing_keys"]:
        raise UserError(f"{folder} lacks tensors such as {min(report['missing_keys'])}. Download it again.")
    return encoder, list(processor.image_mean), list(processor.image_std)


def build_encoder(config: Any) -> nn.Module:
    return AutoModel.from_config(copy.deepcopy(config), dtype=torch.float32, **_options(config))


def _options(config: Any) -> dict[str, Any]:
    return {"add_pooling_layer": False} if config.model_type == "vit" else {}


def build_neck(config: Any, channels: int) -> nn.Module:
    return SamVisionNeck(SamVisionConfig(hidden_size=config.hidden_size, output_channels=channels))


def patch_features(encoder: Any, pixels: Tensor) -> Tensor:
    """Normalised [images, 3, any, any] -> [images, side, side, hidden], without class or register tokens."""
    config = encoder.config
    side = config.image_size // config.patch_size
    pixels = F.interpolate(pixels, (config.image_size,) * 2, mode="bilinear", antialias=True).to(encoder.dtype)
    options = {}
    if config.model_type == "vit_mae":  # it shuffles the patches by this noise, even when it masks none
        options["noise"] = torch.arange(side**2, device=pixels.device).expand(len(pixels), -1)
    return encoder(pixels, **options).last_hidden_state[:, -(side**2) :].unflatten(1, (side, side))


def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
    return like.new_tensor(values)[:, None, None]
