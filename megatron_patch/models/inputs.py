"""What the chat task needs from a family: its tokenizer and template, and the way from media to patches."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron_patch.checkpoint.descriptions import GENERATION_FILE, Patches, read_if_present
from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.patch_format import PatchFormat
from megatron_patch.data.media.pixels import Member
from megatron_patch.data.media.reductions import Reduction
from megatron_patch.data.media.visual import Modality, Visual
from megatron_patch.data.record import ImageEntry, Settings, Turn, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.models.common.processor import StopTokens, read_template, reading_files
from megatron_patch.models.grounding import BoxJson, Grounding
from megatron_patch.models.template_options import STORED_AS, Options, usable_options
from megatron_patch.models.tool_template import needed_prelude


class SizeLimit(NamedTuple):
    visual: Visual  #: an image in a row of any length
    key: str | None  #: what a user raises to make that larger


class ChatInputs(ABC):
    """A subclass sets the attributes that have no value here. Loader workers use it, so it must not need Megatron."""

    media_marks: dict[str, Modality]  #: what the template writes for a medium, and `lay_out` replaces
    placeholder_ids: dict[Modality, int]  #: the tokens whose embeddings the tower's features replace
    control_ids: frozenset[int]  #: tokens that users' text must never produce
    pixel_mean: tuple[float, float, float]  #: normalised = (uint8 - mean) / std
    pixel_std: tuple[float, float, float]
    patch_format: PatchFormat
    start_ids: tuple[int, ...] = ()  #: begin every sample, unless the template has written them
    grounding: Grounding = BoxJson(scale=1000)  #: how boxes and points are written as text

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with reading_files(folder):
            self.tokenizer = self.read_tokenizer(folder)
            self.chat_template: str | None = read_template(folder)
            self._stops = StopTokens(folder)
            self.stored_options: Options = read_if_present(folder, GENERATION_FILE).get(STORED_AS) or {}
        self._stored_template = self.chat_template
        self.template_options: Options = {}
        self.data = DataConfig()
        added = self.tokenizer.get_added_vocab()
        if self.tokenizer.vocab_size <= len(added) and not self.tokenizer.encode("a1", add_special_tokens=False):
            raise UserError(
                f"The tokenizer of {folder} has only its {len(added)} special tokens, and would drop all text. "
                "Copy tokenizer.json from the original checkpoint: vocab.json and merges.txt may not be read."
            )
        self.end_of_document_id: int = added.get("<|endoftext|>", self.tokenizer.eos_token_id)

    @abstractmethod
    def media_plans(
        self,
        entries: Sequence[ImageEntry | VideoEntry],
        settings: Settings | None = None,
        rng: random.Random | None = None,
    ) -> Iterator[list[Visual]]:
        """The media at their budgets, and then ever smaller for as long as a budget may give way.

        Without `rng`, nothing is augmented or drawn.
        """

    @abstractmethod
    def lay_out(self, visual: Visual, in_document: bool = False) -> str:
        """The text that stands for a visual. Its placeholders are later repeated, equally, to `visual.tokens`."""

    @abstractmethod
    def frames(self, visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
        """Decoded and resized: uint8 [3, height, width] each. Raises MediaError."""

    @abstractmethod
    def write_patches(self, visual: Visual, frames: list[torch.Tensor], out: torch.Tensor) -> None:
        """Fills the visual's part of a batch: uint8 [patches, values]."""

    def read_tokenizer(self, folder: Path) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def follow(self, data: DataConfig) -> None:
        """Takes the keys that say how any family's conversations are written."""
        stored, given = usable_options(self.chat_template or "", self.stored_options, data.template_options)
        self.data, self.template_options = data, {**stored, **given}

    def render(self, messages: list[dict[str, Any]], prelude: str = "", **variables: Any) -> str:
        """Raises whatever the template's expressions do."""
        template = prelude + (self.chat_template or "")
        variables = {**self.template_options, **variables}
        return self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **variables)

    def tool_prelude(self) -> str:
        """What the template needs before it to write tools."""
        return needed_prelude(self.render)

    def served_template(self) -> str:
        """An export's, which may take other forms of content than `chat_template`."""
        patched = (keys.get("chat_template") for keys in self.served_patches().values())
        return next(filter(None, patched), self._stored_template or self.chat_template or "")

    def arrange(self, turns: list[Turn]) -> list[Turn]:
        """Any change that the family's own trainer makes to a conversation before the template."""
        return turns

    def size_limits(self, images: Sequence[ImageEntry], settings: Settings) -> list[SizeLimit]:
        """For the images of one sample. A family that has a key for their size names it."""
        return [SizeLimit(visual, None) for visual in next(self.media_plans(images, settings))]

    def most_frame_tokens(self) -> int | None:
        """What the settings allow one frame, if its size is not fixed. None stands for a whole row."""
        return None

    def reductions(self, visuals: Sequence[Visual], settings: Settings) -> list[Reduction | None]:
        """For the images of one sample, as they were fitted into its row. None for one that keeps its size."""
        if not any(map(self._is_reduced, visuals)):
            return [None] * len(visuals)
        images = [ImageEntry(visual.members[0], *visual.source_size[::-1]) for visual in visuals]
        reductions: list[Reduction | None] = []
        for visual, (unfitted, key) in zip(visuals, self.size_limits(images, settings), strict=True):
            keys = ["data.seq_length"] if visual.tokens < unfitted.tokens else []
            if key and (not keys or self._is_reduced(unfitted)):
                keys.append(key)
            reduction = Reduction(visual.source_size, _size_of_source(visual), tuple(keys))
            reductions.append(reduction if self._is_reduced(visual) else None)
        return reductions

    def _is_reduced(self, visual: Visual) -> bool:
        """Whether a side loses more than it would by rounding to whole tokens."""
        token_side = self.patch_format.patch_size * math.sqrt(math.prod(visual.grid) / visual.tokens)
        return any(
            old - new > token_side / 2 for old, new in zip(visual.source_size, _size_of_source(visual), strict=True)
        )

    def positions(self, ids: np.ndarray, spans: Sequence[tuple[int, Visual]]) -> np.ndarray:
        """int64 [3, length]. A span is the index of a visual's first token, and the visual."""
        return np.tile(np.arange(len(ids), dtype=np.int64), (3, 1))

    def training_patches(self) -> Patches:
        """Give transformers' processor the budgets of training, as they were cut down to fit a row."""
        return {}

    def served_patches(self) -> Patches:
        """Give an export's processor the budgets that the user set. The others stay the source's."""
        return self.training_patches()

    def export_patches(self) -> Patches:
        return self.served_patches() | self._stops.patches(self.tokenizer, self.chat_template, self.end_of_document_id)

    def check_token(self, token: str, key: str, wanted: int) -> None:
        """`wanted` is the token's id according to `key` in config.json."""
        if (found := self.tokenizer.get_added_vocab().get(token)) != wanted:
            raise UserError(
                f"In {self._folder}, config.json has {key}={wanted}, but the tokenizer gives {token} the id {found}. "
                "Copy the tokenizer files that belong to this model."
            )


def _size_of_source(visual: Visual) -> tuple[int, int]:
    """After resizing, without any padding."""
    (height, width), (whole_height, whole_width, _, _) = visual.source_size, visual.canvas()
    return round(visual.size[0] * height / whole_height), round(visual.size[1] * width / whole_width)
