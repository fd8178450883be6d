"""One scored box for each cell of a feature grid, in the form and with the names of OWL-ViT's heads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
