"""A visual's pixels as square tiles."""

import io
from collections.abc import Iterator, Mapping
from itertools import product

import torch
from PIL import Image

from megatron_patch.data.media.pixels import Member, from_pillow, resized, source_frames, to_pillow
from megatron_patch.data.media.visual import Visual
from megatron_patch.models.internvl.tiling import Tiling


def load_tiles(
    visual: Visual, members: Mapping[str, Member], tiling: Tiling, background: tuple[int, ...]
) -> list[torch.Tensor]:
    """uint8 [3, side, side] each: an image's tiles row by row and then its thumbnail, or a video's frames."""
    frames = (frame for name in visual.members for frame in source_frames(name, visual, members))
    pictures = _cut(next(frames), visual, tiling) if visual.tiles else frames
    tiles = []
    for place, picture in enumerate(pictures):
        if visual.jpeg_qualities:
            picture = _jpeg_round_trip(picture, visual.jpeg_qualities[place])
        if visual.padded:
            picture = _on_square(picture, background)
        tiles.append(_resized(picture, (tiling.side, tiling.side), tiling))
    return tiles


def _cut(image: torch.Tensor, visual: Visual, tiling: Tiling) -> Iterator[torch.Tensor]:
    whole, side = _resized(image, visual.size, tiling), tiling.side
    corners = list(product(*(range(0, length, side) for length in visual.size)))
    for top, left in corners:
        yield whole[:, top : top + side, left : left + side]
    if visual.grid[0] > len(corners):
        yield _resized(image, (side, side), tiling)


def _resized(picture: torch.Tensor, size: tuple[int, int], tiling: Tiling) -> torch.Tensor:
    if picture.shape[1:] == size:
        return picture
    if tiling.original:
        return from_pillow(to_pillow(picture).resize(size[::-1], Image.Resampling.BICUBIC))
    return resized(picture, size)


def _jpeg_round_trip(picture: torch.Tensor, quality: int) -> torch.Tensor:
    file = io.BytesIO()
    to_pillow(picture).save(file, "JPEG", quality=quality)
    return from_pillow(Image.open(file))


def _on_square(picture: torch.Tensor, background: tuple[int, ...]) -> torch.Tensor:
    image = to_pillow(picture)
    side = max(image.size)
    square = Image.new("RGB", (side, side), background)
    square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
    return from_pillow(square)
