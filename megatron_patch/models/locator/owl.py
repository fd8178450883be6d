"""OWL-ViT as the source of the feature grid."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from megatron_patch.errors import UserError
from megatron_patch.files import read_json

#: The start of a locator's tensor names -> that of OwlViTForObjectDetection's.
PRETRAINED = {
    "encoder.vision_model.": "owlvit.vision_model.",
    "encoder.layer_norm.": "layer_norm.",
    "class_head.": "class_head.",
    "box_head.": "box_head.",
}


class OwlEncoder(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        from transformers import OwlViTVisionConfig, OwlViTVisionModel

        super().__init__()
        config = OwlViTVisionConfig(**settings)
        self.side, self.cells = config.image_size, config.image_size // config.patch_size
        self.vision_model = OwlViTVisionModel(config).vision_model
        self.layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 [images, 3, side, side] -> [images, rows, columns, channels]"""
        mean, std = torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD], device=images.device)[:, :, None, None]
        tokens = self.vision_model(pixel_values=(images / 255 - mean) / std).last_hidden_state
        tokens = self.vision_model.post_layernorm(tokens)
        return self.layer_norm(tokens[:, 1:] * tokens[:, :1]).unflatten(1, (self.cells, self.cells))


def read_owl_sizes(folder: Path) -> tuple[dict[str, Any], int]:
    """The vision model's settings, and the width of a query."""
    from transformers import OwlViTConfig

    kind = read_json(folder / "config.json").get("model_type")
    if kind != "owlvit":
        raise UserError(
            f"locator.encoder must be an OWL-ViT detector, such as google/owlvit-base-patch16, but {folder} has "
            f"model_type {kind}. Leave it unset to use the model's own tower."
        )
    config = OwlViTConfig.from_pretrained(folder)
    keys = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size")
    settings = {key: getattr(config.vision_config, key) for key in (*keys, "hidden_act", "layer_norm_eps")}
    return settings, config.text_config.hidden_size
