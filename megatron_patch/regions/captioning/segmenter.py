"""SAM with its processor, as transformers runs them."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from megatron_patch.data.record import Corners
from megatron_patch.regions.encoder import View, plain_view
from megatron_patch.regions.front import sam_prompts

type Prompt = tuple[float, ...]  #: a box's x1, y1, x2, y2 or a point's x, y, in the image's pixels


@dataclass(frozen=True)
class Seen:
    """An image, encoded once for all of its regions."""

    image: Image.Image
    pixels: Tensor  #: SAM's input, [1, 3, side, side]
    features: Tensor  #: [1, channels, height, width]

    @property
    def view(self) -> View:
        return plain_view((self.image.height, self.image.width), self.pixels.shape[-1])

    def scaled(self, prompts: list[Prompt]) -> Tensor:
        """Boxes only or points only -> [prompts, 4 or 2] in the pixels of SAM's input"""
        view = self.view
        rows = [view.box(cast(Corners, prompt)) if len(prompt) == 4 else view.point(*prompt) for prompt in prompts]
        return torch.tensor(rows, dtype=torch.float32, device=self.pixels.device)


@dataclass(frozen=True)
class Segmenter:
    sam: Any
    processor: Any

    @torch.no_grad()
    def look(self, image: Image.Image) -> Seen:
        pixels = self.processor(image, return_tensors="pt")["pixel_values"].to(self.sam.device)
        return Seen(image, pixels, self.sam.get_image_embeddings(pixels))

    @torch.no_grad()
    def segment(self, seen: Seen, prompts: list[Prompt]) -> tuple[np.ndarray, np.ndarray]:
        """Masks, bool [prompts, 3, height, width], and SAM's estimate of each one's IoU, [prompts, 3]."""
        output, view = self.sam(image_embeddings=seen.features, **sam_prompts(seen.scaled(prompts)[None])), seen.view
        (masks,) = self.processor.post_process_masks(output.pred_masks, [view.source], [view.resized])
        return masks.cpu().numpy(), output.iou_scores[0].cpu().numpy()
