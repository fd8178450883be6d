"""SmolVLM's inputs, by the settings of transformers' processors: tiles and frames, and the text around them."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from num2words import num2words
from transformers import AutoConfig, Idefics3ImageProcessor, ProcessorMixin, SmolVLMVideoProcessor
from transformers.image_utils import SizeDict
from transformers.models.smolvlm import processing_smolvlm as wording
from transformers.video_utils import VideoMetadata

from megatron_patch.checkpoint import descriptions
from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.errors import check_size
from megatron_patch.data.media.patch_format import BatchMedia, TileFormat
from megatron_patch.data.media.pixels import Member, patchify, source_frames
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, Settings, Turn, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.models.common import processor
from megatron_patch.models.inputs import ChatInputs, SizeLimit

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
        indices = tuple(dict.fromkeys(video.shown[place] for place in places))  # each has its time, so none repeats
        sizes = ((self.side, self.side), *self._grid_and_tokens(len(indices)))
        seconds = total / len(indices) / fps
        return Visual.of_video(video, indices, fps, *sizes, seconds_per_grid=seconds, duration=video.ticks / fps)

    def _grid_and_tokens(self, pictures: int) -> tuple[tuple[int, int, int], int]:
        return (pictures, self._patches, self._patches), pictures * self._tile_tokens


IMAGE, VIDEO, AROUND, WHOLE = "<image>", "<video>", "<fake_token_around_image>", "<global-img>"
_ACROSS = range(1, MOST_TILES_ACROSS + 1)
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in _ACROSS for column in _ACROSS]
_HAS_VIDEO = "messages | map(attribute='content') | sum(start=[]) | selectattr('type', 'eq', 'video') | list"


class SmolVLMInputs(ChatInputs):
    patch_format: "RowTileFormat"

    def __init__(self, folder: Path, data: DataConfig) -> None:
        super().__init__(folder)
        with processor.reading_files(folder):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._images = Idefics3ImageProcessor.from_pretrained(folder)  # SmolVLM2's is a copy of it
            self._videos = SmolVLMVideoProcessor.from_pretrained(folder) if config.model_type == "smolvlm" else None
            self._stored = processor.read_stored(folder)
            tile_tokens = ProcessorMixin.get_processor_dict(folder)[0].get("image_seq_len", 169)
        _check_keys(data, takes_video=self._videos is not None)
        self._check_files(folder, config, tile_tokens)
        vision = config.vision_config
        patches = vision.image_size // vision.patch_size
        self._tiling = Tiling(self._images, self._videos, data, patches, tile_tokens)

        added = self.tokenizer.get_added_vocab()
        self.media_marks = {IMAGE: "image", VIDEO: "video"}
        self.placeholder_ids = {"image": added[IMAGE]}
        if self._videos:
            self.placeholder_ids["video"] = added[IMAGE]
            self.chat_template = self.chat_template and _with_video_template(self.chat_template)
        self.start_ids = tuple(self.tokenizer.encode(""))
        control = (IMAGE, AROUND, WHOLE, *_TILE_TOKENS, "<end_of_utterance>", "<|endoftext|>")
        self.control_ids = frozenset(added[token] for token in control if token in added)
        self.pixel_mean, self.pixel_std = processor.pixel_statistics(self._images)
        self.patch_format = RowTileFormat(
            vision.patch_size, 1, self.pixel_mean, self.pixel_std, patches=patches, merge=config.scale_factor
        )

    def arrange(self, turns: list[Turn]) -> list[Turn]:
        """The template puts a space after the role unless an image comes first, so an empty text must not."""
        return [replace(turn, parts=tuple(part for part in turn.parts if part != "")) for turn in turns]

    def media_plans(
        self,
        entries: Sequence[ImageEntry | VideoEntry],
        settings: Settings | None = None,
        rng: random.Random | None = None,
    ) -> Iterator[list[Visual]]:
        if entries:
            processor.warn_of_unused(settings)
        return self._tiling.plans(entries)

    def size_limits(self, images: Sequence[ImageEntry], settings: Settings) -> list[SizeLimit]:
        tiling = self._tiling
        can_grow = not tiling.splits or tiling.edge < MOST_TILES_ACROSS * tiling.side
        return [SizeLimit(visual, "data.max_tiles" if can_grow else None) for visual in next(tiling.plans(images))]

    def lay_out(self, visual: Visual, in_document: bool = False) -> str:
        columns, rows = visual.tiles or (0, 0)
        picture = wording.get_image_prompt_string(rows, columns, 1, AROUND, IMAGE, WHOLE)
        if visual.modality == "image":
            return picture
        duration = timedelta(seconds=int(visual.duration))
        text = wording.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(visual.grid[0]), video_duration=duration)
        for time in visual.timestamps:
            minutes, seconds = divmod(int(time), 60)
            text += wording.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02d}:{seconds:02d}") + picture
        return text + wording.DEFAULT_MEDIA_OUTTRO

    def frames(self, visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
        return self._tiling.load(visual, members)

    def write_patches(self, visual: Visual, frames: list[torch.Tensor], out: torch.Tensor) -> None:
        form = self.patch_format
        seen = form.patches * form.patch_size  # of the 2.2B model's 384 pixels, its patches cover 378
        patchify([frame[:, :seen, :seen] for frame in frames], form.patch_size, form.merge, 1, out)

    def training_patches(self) -> descriptions.Patches:
        """Only what the user set. A sample that had to shrink changes nothing here."""
        tiling, image, video = self._tiling, dict[str, Any](), dict[str, Any]()
        if tiling.splits != self._images.do_image_splitting:
            image["do_image_splitting"] = tiling.splits
        if tiling.edge != self._images.size["longest_edge"]:
            image["size"] = {"longest_edge": tiling.edge}
        if self._videos is None:
            return processor.place_patches(self._stored, image, {}, new_video_file=None)
        size = {"longest_edge": self._videos.size["longest_edge"]}
        if (tiling.fps, tiling.max_frames) != (self._videos.fps, self._videos.num_frames):
            sampling = {"fps": tiling.fps, "max_frames": tiling.max_frames, "video_size": size}
            video = {"fps": tiling.fps, "num_frames": tiling.max_frames, "video_sampling": sampling}
        whole = {"video_processor_type": "SmolVLMVideoProcessor", "size": size}
        return processor.place_patches(self._stored, image, video, whole)

    def _check_files(self, folder: Path, config: Any, tile_tokens: int) -> None:
        self.check_token(IMAGE, "image_token_id", config.image_token_id)
        side = config.vision_config.image_size
        tokens = (side // config.vision_config.patch_size // config.scale_factor) ** 2
        for each in filter(None, (self._images, self._videos)):
            if (found := (each.max_image_size["longest_edge"], tile_tokens)) != (side, tokens):
                raise UserError(
                    f"In {folder}, the processor's max_image_size and image_seq_len are {found}, but config.json "
                    f"describes tiles of {side} pixels and {tokens} tokens. Correct one of them."
                )
            if not each.do_resize or not each.size.get("longest_edge"):
                raise UserError(
                    f"In {folder}, set the processor's do_resize to true, and give its size a longest_edge."
                )
            if processor.pixel_statistics(each) != processor.pixel_statistics(self._images):
                raise UserError(f"In {folder}, give videos and images the same image_mean and image_std.")


@dataclass(frozen=True, kw_only=True)
class RowTileFormat(TileFormat):
    """Tiles are grouped by row, and a row is filled up with tiles of zeros, which the model passes over."""

    def media_arguments(self, batch: BatchMedia) -> dict[str, Any]:
        tiles = self.tiles(batch)
        if not len(tiles):
            return {}
        counts = (batch.image_input_mask | batch.video_input_mask).sum(dim=1) // (self.patches // self.merge) ** 2
        return {"pixel_values": torch.nn.utils.rnn.pad_sequence(list(tiles.split(counts.tolist())), batch_first=True)}


def _check_keys(data: DataConfig, takes_video: bool) -> None:
    data.refuse(("max_pixels", "video_max_pixels"), "SmolVLM's tiles have one size. Use data.max_tiles instead")
    data.refuse(("min_pixels",), "SmolVLM already enlarges every image to fill its tiles. Remove the key")
    if not takes_video:
        data.refuse(("video_fps", "video_max_frames"), "this model takes no video. Remove the key, or use SmolVLM2")
    if data.decode != "exact":
        raise UserError(f"data.decode={data.decode} is not available for SmolVLM. Use exact.")


def _with_video_template(own: str) -> str:
    """For a conversation with a video, transformers' processor takes its own template in place of the checkpoint's."""
    own = own.removesuffix("\n")  # as Jinja does at a template's end
    return f"{{% if {_HAS_VIDEO} %}}{wording.DEFAULT_CHAT_TEMPLATE}{{% else +%}}{own}{{%+ endif %}}"
