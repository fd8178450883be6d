"""What the chat task needs from SmolVLM: tokenizer and template, the text around tiles, and the export's settings."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from num2words import num2words
from transformers import AutoConfig, Idefics3ImageProcessor, ProcessorMixin, SmolVLMVideoProcessor
from transformers.models.smolvlm import processing_smolvlm as wording

from megatron_patch.checkpoint import descriptions
from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.patch_format import BatchMedia, TileFormat
from megatron_patch.data.media.pixels import Member, patchify
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, Settings, Turn, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.families.smolvlm.tiling import MOST_TILES_ACROSS, Tiling
from megatron_patch.models.common import processor
from megatron_patch.models.inputs import ChatInputs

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
    if not takes_video:
        data.refuse(("video_fps", "video_max_frames"), "this model takes no video. Remove the key, or use SmolVLM2")
    if data.decode != "exact":
        raise UserError(f"data.decode={data.decode} is not available for SmolVLM. Use exact.")


def _with_video_template(own: str) -> str:
    """For a conversation with a video, transformers' processor takes its own template in place of the checkpoint's."""
    own = own.removesuffix("\n")  # as Jinja does at a template's end
    return f"{{% if {_HAS_VIDEO} %}}{wording.DEFAULT_CHAT_TEMPLATE}{{% else +%}}{own}{{%+ endif %}}"
