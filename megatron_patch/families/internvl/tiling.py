"""Chooses the tiles of a sample's images and the frames of its videos, and cuts them."""

import io
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import torch
from PIL import Image
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from megatron_patch.data.media.errors import check_size
from megatron_patch.data.media.pixels import Member, from_pillow, resized, source_frames, to_pillow
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, VideoEntry

MERGE = 2  #: patches along each side of a token
_JPEG_QUALITIES = (75, 100)
_ASSUMED_FPS = 2.0  # of a list of frames


@dataclass(frozen=True)
class Tiling:
    side: int  #: of a tile, in pixels
    patch_size: int
    original: bool  #: follows OpenGVLab's trainer rather than transformers' processor
    tiled: bool = True  #: otherwise an image is resized to one tile
    min_tiles: int = 1
    max_tiles: int = 12  #: the original shares them between a sample's images
    thumbnail: bool = True
    pad_to_square: bool = False
    augment: bool = False
    min_frames: int = 4
    max_frames: int = 12
    max_listed_frames: int | None = None  #: transformers' processor takes a list whole
    fps: float | None = None  #: if set, it decides the number of frames, within their limits
    fixed_tiles: bool = False  #: set by the user, so they do not give way
    fixed_frames: bool = False

    @property
    def tile_tokens(self) -> int:
        return (self.side // self.patch_size // MERGE) ** 2

    def plans(self, entries: Sequence[ImageEntry | VideoEntry], seed: int | None) -> Iterator[list[Visual]]:
        """The most tiled images give way first, and then the longest videos. Each plan makes the same draws."""
        for entry in entries:
            check_size(entry.width, entry.height)
        images = sum(isinstance(entry, ImageEntry) for entry in entries)
        tiles = self.max_tiles // max(images, 1) if self.original else self.max_tiles
        frames = None
        while True:
            rngs = (None if seed is None else random.Random(f"{seed}/{place}") for place in range(len(entries)))
            visuals = [
                self._image(entry, tiles, rng) if isinstance(entry, ImageEntry) else self._video(entry, frames, rng)
                for entry, rng in zip(entries, rngs, strict=True)
            ]
            yield visuals
            most_tiles = max((visual.tiles[0] * visual.tiles[1] for visual in visuals if visual.tiles), default=0)
            most_frames = max((visual.grid[0] for visual in visuals if visual.modality == "video"), default=0)
            if not self.fixed_tiles and most_tiles > self.min_tiles:
                tiles = most_tiles - 1
            elif not self.fixed_frames and most_frames > self.min_frames:
                frames = max(most_frames * 9 // 10, self.min_frames)
            else:
                return

    def _image(self, image: ImageEntry, max_tiles: int, rng: random.Random | None) -> Visual:
        source = (image.height, image.width)
        if not self.tiled:
            return self._finish(Visual("image", (image.member,), None, source, *self._sizes(1)), rng)
        columns, rows = get_optimal_tiled_canvas(source, (self.side, self.side), self.min_tiles, max_tiles)
        _, grid, tokens = self._sizes(columns * rows + (self.thumbnail and columns * rows > 1))
        size = (rows * self.side, columns * self.side)
        visual = Visual("image", (image.member,), None, source, size, grid, tokens, tiles=(columns, rows))
        return self._finish(visual, rng)

    def _video(self, video: VideoEntry, most: int | None, rng: random.Random | None) -> Visual:
        count = self._frame_count(video, rng)
        indices = tuple(video.shown[place] for place in self._spread(video, min(count, most or count), rng))
        fps = video.fps or self.fps or _ASSUMED_FPS
        seconds = len(video.shown) / len(indices) / fps
        visual = Visual.of_video(video, indices, fps, *self._sizes(len(indices)), seconds_per_grid=seconds)
        return self._finish(visual, rng)

    def _frame_count(self, video: VideoEntry, rng: random.Random | None) -> int:
        total = len(video.shown)
        if not self.original and not video.container:
            return min(total, self.max_listed_frames or total)
        count = self.max_frames
        if self.fps is not None:
            count = min(max(int(total / (video.fps or self.fps) * self.fps), self.min_frames), count)
        elif self.original and rng is not None:
            count = rng.randint(self.min_frames, count)
        return count if self.original and video.container else min(count, total)

    def _spread(self, video: VideoEntry, count: int, rng: random.Random | None) -> list[int]:
        """One frame from each of `count` equal parts. A video that has too few repeats its last."""
        total = len(video.shown)
        if count >= total:
            return [min(place, total - 1) for place in range(count)]
        if self.original and rng is not None:
            edges = [total * part // count for part in range(count + 1)]
            return [rng.randrange(first, end) for first, end in pairwise(edges)]
        # In float32, as transformers rounds them.
        return torch.arange(total / count / 2, total, total / count, dtype=torch.float32).int().tolist()[:count]

    def _sizes(self, pictures: int) -> tuple[tuple[int, int], tuple[int, int, int], int]:
        patches = self.side // self.patch_size
        return (self.side, self.side), (pictures, patches, patches), pictures * self.tile_tokens

    def _finish(self, visual: Visual, rng: random.Random | None) -> Visual:
        if not self.augment:
            return replace(visual, padded=self.pad_to_square and visual.tiles is None)
        qualities = (rng.randint(*_JPEG_QUALITIES) for _ in range(visual.grid[0])) if rng else ()
        return replace(visual, jpeg_qualities=tuple(qualities))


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
