"""OWL-ViT as the source of the feature grid."""

from dataclasses import asdict, fields
from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.locator.shape import OwlShape, first_fault

#: The start of a locator's tensor names -> that of OwlViTForObjectDetection's.
PRETRAINED = {
    "encoder.vision_model.": "owlvit.vision_model.",
    "encoder.layer_norm.": "layer_norm.",
    "class_head.": "class_head.",
    "box_head.": "box_head.",
}


class OwlEncoder(nn.Module):
    def __init__(self, shape: OwlShape) -> None:
        from transformers import OwlViTVisionConfig, OwlViTVisionModel

        super().__init__()
        config = OwlViTVisionConfig(**asdict(shape))
        self.side, self.cells = shape.image_size, shape.image_size // shape.patch_size
        self.vision_model = OwlViTVisionModel(config).vision_model
        self.layer_norm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def forward(self, images: Tensor) -> Tensor:
        """uint8 [images, 3, side, side] -> [images, rows, columns, channels]"""
        mean, std = torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD], device=images.device)[:, :, None, None]
        tokens = self.vision_model(pixel_values=(images / 255 - mean) / std).last_hidden_state
        tokens = self.vision_model.post_layernorm(tokens)
        return self.layer_norm(tokens[:, 1:] * tokens[:, :1]).unflatten(1, (self.cells, self.cells))


def read_owl_sizes(folder: Path) -> tuple[OwlShape, int]:
    """The vision model's settings, and the width of a query."""
    from transformers import OwlViTConfig

    kind = read_json(folder / "config.json").get("model_type")
    if kind != "owlvit":
        raise UserError(
            f"locator.encoder must be an OWL-ViT detector, such as google/owlvit-base-patch16, but {folder} has "
            f"model_type {kind}. Leave it unset to use the model's own tower."
        )
    try:
        config = OwlViTConfig.from_pretrained(folder)
        settings = {each.name: getattr(config.vision_config, each.name) for each in fields(OwlShape)}
        return TypeAdapter(OwlShape).validate_python(settings), config.text_config.hidden_size
    except (StrictDataclassError, ValidationError) as error:
        fault = first_fault(error) if isinstance(error, ValidationError) else " ".join(str(error).split())
        raise UserError(f"{folder / 'config.json'} is damaged ({fault}). Download or copy it again.") from None
