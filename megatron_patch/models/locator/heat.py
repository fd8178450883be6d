"""The heat-map decoder: SAM's two-way transformer, with a query as its only prompt and a smoother upscaler."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.sam.modeling_sam import SamFeedForward, SamMaskDecoderConfig, SamTwoWayTransformer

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
