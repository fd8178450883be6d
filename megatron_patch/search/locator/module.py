"""The locator, a plain torch module that training and inference share: OWL-ViT's heads, and SAM's heat-map decoder."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub.errors import StrictDataclassError
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.sam.modeling_sam import SamFeedForward, SamMaskDecoderConfig, SamTwoWayTransformer

from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.search.locator.shape import LocatorShape, OwlShape, first_fault

#: A new class head starts at logits of 10 * (cosine - 0.4): few cells fire, and the cosine alone can change that.
INITIAL_SCALE, INITIAL_SHIFT = 10.0, -0.4


class ClassHead(nn.Module):
    def __init__(self, channels: int, query_size: int) -> None:
        super().__init__()
        self.dense0 = nn.Linear(channels, query_size)
        self.logit_shift, self.logit_scale = nn.Linear(channels, 1), nn.Linear(channels, 1)
        for layer, start in ((self.logit_shift, INITIAL_SHIFT), (self.logit_scale, INITIAL_SCALE - 1)):
            nn.init.zeros_(layer.weight)
            nn.init.constant_(layer.bias, start)

    def forward(self, cells: Tensor, queries: Tensor) -> Tensor:
        """[cells, channels], and each cell's query -> float32 logits [cells]"""
        cosine = F.cosine_similarity(self.dense0(cells).float(), queries.float(), dim=1, eps=1e-6)
        shift, scale = self.logit_shift(cells).float()[:, 0], self.logit_scale(cells).float()[:, 0]
        return (cosine + shift) * (F.elu(scale) + 1)


class BoxHead(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.dense0, self.dense1 = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.dense2 = nn.Linear(channels, 4)
        nn.init.zeros_(self.dense2.weight)  # a new head starts at the priors
        nn.init.zeros_(self.dense2.bias)

    def forward(self, cells: Tensor, priors: Tensor) -> Tensor:
        """-> float32 [cells, 4]: centre x, centre y, width and height, from 0 to 1"""
        change = self.dense2(F.gelu(self.dense1(F.gelu(self.dense0(cells))))).float()
        return torch.sigmoid(change + torch.log(priors + 1e-4) - torch.log1p(1e-4 - priors))


def box_priors(rows: int, columns: int, anchor: float, device: torch.device) -> Tensor:
    """[cells, 4]: a box of one cell, centred `anchor` of the way through that cell."""
    y, x = ((torch.arange(count, device=device) + anchor) / count for count in (rows, columns))
    centres = torch.cartesian_prod(y, x).flip(1)
    return torch.cat([F.pad(centres, (0, 1), value=1 / columns), torch.full_like(centres[:, :1], 1 / rows)], dim=1)


#: SAM's IoU token and its four mask tokens. The map comes from the first mask token, and the rest only attend.
OUTPUT_TOKENS, MAP_TOKEN = 5, 1
_PLASTIC_NUMBER = 1.324717957244746


class HeatDecoder(nn.Module):
    def __init__(self, channels: int, width: int, heads: int) -> None:
        super().__init__()
        self.projection = nn.Linear(channels, width, bias=False)
        self.no_mask = nn.Parameter(torch.randn(width))
        self.tokens = nn.Parameter(torch.randn(OUTPUT_TOKENS, width))
        sizes = {"hidden_size": width, "mlp_dim": 8 * width, "num_attention_heads": heads}
        self.transformer = SamTwoWayTransformer(SamMaskDecoderConfig(**sizes, attn_implementation="sdpa"))
        self.upscale1 = nn.Conv2d(width, width // 4, 3, padding=1)
        self.norm = nn.LayerNorm(width // 4, eps=1e-6)
        self.upscale2 = nn.Conv2d(width // 4, width // 8, 3, padding=1)
        self.readout = SamFeedForward(width, width, width // 8, num_layers=3)

    def forward(self, grids: Tensor, queries: Tensor) -> Tensor:
        """[queries, rows, columns, channels] and [queries, width] -> float32 logits [queries, 4 rows, 4 columns]"""
        count, rows, columns, _ = grids.shape
        image = self.projection(grids) + self.no_mask
        positions = fourier_positions(rows, columns, image.shape[-1], image.device).to(image.dtype)
        tokens = torch.cat([self.tokens.expand(count, -1, -1), queries[:, None]], dim=1)
        tokens, image = self.transformer(tokens[:, None], image.permute(0, 3, 1, 2), positions[None], None)
        image = image.reshape(count, rows, columns, -1).permute(0, 3, 1, 2)
        image = self.upscale1(_doubled(image))
        image = F.gelu(self.norm(image.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        image = F.gelu(self.upscale2(_doubled(image)))
        return (self.readout(tokens[:, 0, MAP_TOKEN]).float()[:, :, None, None] * image.float()).sum(dim=1)


def resize_heat(heat: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(heat[None, None], size, mode="bilinear")[0, 0]


def fourier_positions(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """[width, rows, columns]. SAM draws its frequencies from a normal distribution and stores them. These are that
    distribution's quantiles at an evenly spread sequence, so that they need no storing and are never rounded."""
    steps = torch.arange(1, width // 2 + 1, dtype=torch.float64, device=device)
    spread = torch.stack([steps / _PLASTIC_NUMBER, steps / _PLASTIC_NUMBER**2]).add(0.5).frac()
    across, down = 2 * math.pi * torch.special.ndtri(spread).float()[:, :, None, None]
    y, x = ((2 * torch.arange(count, device=device) + 1) / count - 1 for count in (rows, columns))
    angles = down * y[:, None] + across * x
    return torch.cat([angles.sin(), angles.cos()])


def _doubled(image: Tensor) -> Tensor:
    return F.interpolate(image, scale_factor=2, mode="bilinear")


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


@dataclass(frozen=True)
class Prediction:
    """For one query, in float32."""

    logits: Tensor  #: [cells]
    boxes: Tensor  #: [cells, 4]: centre x, centre y, width and height, as shares of the image
    heat: Tensor | None  #: logits [4 rows, 4 columns]


class Locator(nn.Module):
    def __init__(self, shape: LocatorShape) -> None:
        super().__init__()
        self.shape = shape
        self.encoder = OwlEncoder(shape.encoder_config) if shape.encoder_config else None
        self.grid_norm = nn.Identity() if self.encoder else nn.LayerNorm(shape.channels)
        self.box_query = _query_head(shape.hidden, shape.query_size)
        self.class_head = ClassHead(shape.channels, shape.query_size)
        self.box_head = BoxHead(shape.channels)
        self.heat_query = _query_head(shape.hidden, shape.heat_width)
        self.heat = HeatDecoder(shape.channels, shape.heat_width, shape.heat_heads)
        # OWL-ViT's box head learnt from each cell's far corner. There the last row and column saturate the sigmoid,
        # which a head that starts from nothing would never overcome.
        self._anchor = 1.0 if self.encoder else 0.5

    def forward(self, states: Tensor, views: list[Tensor], with_heat: list[bool]) -> list[Prediction]:
        """`states` is [queries, hidden]. Each query's view is its image's tokens from the model's own tower,
        [rows, columns, hidden], or for OWL-ViT the image itself, uint8 [3, side, side]."""
        grids = list(self.encoder(torch.stack(views))) if self.encoder else views
        sizes = [(grid.shape[0], grid.shape[1]) for grid in grids]
        counts = [rows * columns for rows, columns in sizes]
        cells = self.grid_norm(torch.cat([grid.flatten(0, 1) for grid in grids]))
        queries = self.box_query(states)
        queries = torch.cat([query.expand(count, -1) for query, count in zip(queries, counts, strict=True)])
        logits = self.class_head(cells, queries).split(counts)
        priors = {size: box_priors(*size, self._anchor, states.device) for size in set(sizes)}
        boxes = self.box_head(cells, torch.cat([priors[size] for size in sizes])).split(counts)

        by_size = defaultdict(list)
        for query, wanted in enumerate(with_heat):
            if wanted:
                by_size[sizes[query]].append(query)
        heat: dict[int, Tensor] = {}
        prompts, own_cells = self.heat_query(states), cells.split(counts)
        for size, group in by_size.items():
            maps = self.heat(torch.stack([own_cells[query] for query in group]).unflatten(1, size), prompts[group])
            heat.update(zip(group, maps, strict=True))
        return [Prediction(logits[query], boxes[query], heat.get(query)) for query in range(len(states))]

    def blank_view(self, like: Tensor) -> Tensor:
        """The least that `forward` takes."""
        if self.encoder:
            return like.new_zeros(3, self.encoder.side, self.encoder.side, dtype=torch.uint8)
        return like.new_zeros(1, 1, self.shape.channels)


def _query_head(hidden: int, size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, size))
