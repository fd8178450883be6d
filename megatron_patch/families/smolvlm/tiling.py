"""Chooses and cuts the tiles of images and the frames of videos, by the settings of transformers' processors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.errors import check_size
from megatron_patch.data.media.pixels import Member, source_frames
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError

MOST_TILES_ACROSS = 6  #: the tokenizer has row and column tokens for no more
LEAST_FRAMES = 4  #: a video that must shrink keeps this many


class Tiling:
    def __init__(self, images: Any, videos: Any | None, data: DataConfig, patches: int, tile_tokens: int) -> None:
        """`images` and `videos` are the checkpoint's processors. A tile is `patches` high and wide."""
        self._images, self._videos, self._data = images, videos, data
        self._patches, self._tile_tokens = patches, tile_tokens
        self.side: int = images.max_image_size["longest_edge"]
        #: Every image is first scaled, up or down, to this longest edge.
        self.edge: int = images.size["longest_edge"]
        self.splits: bool = images.do_image_splitting
        if data.max_tiles is not None:
            across = math.isqrt(data.max_tiles)
            if across > MOST_TILES_ACROSS:
                raise UserError(f"data.max_tiles={data.max_tiles} is above SmolVLM's {MOST_TILES_ACROSS**2}. Lower it.")
            self.splits = across > 1
            self.edge = across * self.side if self.splits else self.edge
        self.fps: float = data.video_fps or getattr(videos, "fps", None) or 1
        self.max_frames: int = data.video_max_frames or getattr(videos, "num_frames", None) or 64

    def plans(self, entries: Sequence[ImageEntry | VideoEntry]) -> Iterator[list[Visual]]:
        """Images give way first, by a tile along their longest edge, and then the longest videos."""
        for entry in entries:
            check_size(entry.width, entry.height)
        edge, most_frames = self.edge if self.splits else None, self._data.video_max_frames
        while True:
            visuals = [
                self._image(entry, edge) if isinstance(entry, ImageEntry) else self._video(entry, most_frames)
                for entry in entries
            ]
            yield visuals
            across = max((max(visual.tiles) for visual in visuals if visual.tiles), default=1)
            frames = max((visual.grid[0] for visual in visuals if visual.modality == "video"), default=0)
            if self._data.max_tiles is None and across > 1:
                edge = (across - 1) * self.side
            elif self._data.video_max_frames is None and frames > LEAST_FRAMES:
                most_frames = max(frames * 9 // 10, LEAST_FRAMES)
            else:
                return

    def load(self, visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
        """uint8 [3, side, side] each: an image's tiles row by row and then the whole of it, or a video's frames."""
        frames = (frame for name in visual.members for frame in source_frames(name, visual, members))
        if self._videos and visual.modality == "video":
            size = SizeDict(longest_edge=self._videos.size["longest_edge"])
            return [self._videos.resize(frame, size, self._videos.resample) for frame in frames]
        # The processor resizes up to three times, and each step rounds to whole levels.
        edge = min(self.edge, max(visual.size)) if visual.tiles else self.edge  # less for an image that gave way
        picture = self._resized(next(frames), longest_edge=edge)
        picture = self._resized(picture, height=visual.size[0], width=visual.size[1])
        if not visual.tiles:
            return [picture]
        corners = product(*(range(0, length, self.side) for length in visual.size))
        tiles = [picture[:, top : top + self.side, left : left + self.side] for top, left in corners]
        return [*tiles, self._resized(picture, height=self.side, width=self.side)]

    def _resized(self, picture: torch.Tensor, **size: int) -> torch.Tensor:
        return self._images.resize(picture, SizeDict(**size), self._images.resample)

    def _image(self, image: ImageEntry, edge: int | None) -> Visual:
        source, rows, columns = (image.height, image.width), 0, 0
        if edge is not None:
            settings = {"size": {"longest_edge": edge}, "do_image_splitting": True}
            _, rows, columns = self._images.get_number_of_image_patches(*source, settings)
        if not rows:
            return Visual("image", (image.member,), None, source, (self.side, self.side), *self._grid_and_tokens(1))
        size, grid_and_tokens = (rows * self.side, columns * self.side), self._grid_and_tokens(rows * columns + 1)
        return Visual("image", (image.member,), None, source, size, *grid_and_tokens, tiles=(columns, rows))

    def _video(self, video: VideoEntry, most: int | None) -> Visual:
        if self._videos is None:
            raise Skip("no_video", "it has a video, which SmolVLM2 takes but this model does not")
        fps, total = video.fps or self.fps, len(video.shown)
        if video.container:
            metadata = VideoMetadata(total, fps, duration=total / fps)
            places = self._videos.sample_frames(metadata, min(most or self.max_frames, self.max_frames), self.fps)
        else:  # whoever made a list of frames has sampled them already
            places = np.linspace(0, total - 1, min(total, most or total), dtype=int)
        indices = tuple(video.shown[place] for place in places)
        return Visual(
            "video",
            video.members if video.container else tuple(video.members[index] for index in indices),
            indices if video.container else None,
            (video.height, video.width),
            (self.side, self.side),
            *self._grid_and_tokens(len(indices)),
            seconds_per_grid=total / len(indices) / fps,
            source_frames=video.frames if video.container else None,
            timestamps=tuple(index / fps for index in indices),
            duration=video.frames / fps,
        )

    def _grid_and_tokens(self, pictures: int) -> tuple[tuple[int, int, int], int]:
        return (pictures, self._patches, self._patches), pictures * self._tile_tokens
