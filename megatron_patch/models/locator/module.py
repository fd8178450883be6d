"""The locator: a plain torch module that training and inference share."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_patch.models.locator.detector import BoxHead, ClassHead, box_priors
from megatron_patch.models.locator.heat import HeatDecoder
from megatron_patch.models.locator.owl import OwlEncoder
from megatron_patch.models.locator.shape import LocatorShape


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
