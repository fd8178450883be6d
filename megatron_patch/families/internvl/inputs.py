"""What the chat task needs from InternVL, in either checkpoint format."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError

from megatron_patch.checkpoint.descriptions import LEGACY_TEMPLATE_FILE, TEMPLATE_FILE, TOKENIZER_FILE, Patches
from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.patch_format import PatchFormat, TileFormat
from megatron_patch.data.media.pixels import Member, patchify
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, Settings, Turn, VideoEntry
from megatron_patch.errors import UserError
from megatron_patch.families.internvl.processor_files import NativeFiles, OriginalFiles, for_run
from megatron_patch.families.internvl.styles import (
    CONTEXT,
    IMAGE_END,
    IMAGE_START,
    STYLES,
    VIDEO,
    adds_bos,
    arranged,
    chat_template,
    text_template,
)
from megatron_patch.families.internvl.tiling import MERGE, Tiling, load_tiles
from megatron_patch.families.internvl.tokenizer import load_tokenizer
from megatron_patch.files import read_json
from megatron_patch.models.common.processor import Triple, reading_files, without_row
from megatron_patch.models.grounding import BoxTags, Grounding
from megatron_patch.models.inputs import ChatInputs, SizeLimit

_PICTURE = IMAGE_START + CONTEXT + IMAGE_END
_MORE_TILES = 36  # enough to tell whether the limit on tiles is what holds an image back


class InternVLInputs(ChatInputs):
    grounding: Grounding = BoxTags(scale=1000)

    def __init__(self, folder: Path, data: DataConfig) -> None:
        super().__init__(folder)
        tokenizer = self.tokenizer
        with reading_files(folder):
            original = read_json(folder / "config.json").get("model_type") == "internvl_chat"
            self._files = OriginalFiles(folder) if original else NativeFiles(folder)
        has_template_file = any((folder / name).exists() for name in (TEMPLATE_FILE, LEGACY_TEMPLATE_FILE))
        self._template_holder = LEGACY_TEMPLATE_FILE if has_template_file else TOKENIZER_FILE
        self.settings = for_run(self._files.settings, data)
        self._exported = for_run(self._files.settings, without_row(data))
        self._tiling = self.settings.tiling
        self._style = style = STYLES[self.settings.style] if self.settings.style else None

        added = tokenizer.get_added_vocab()
        needed = {IMAGE_START, IMAGE_END, CONTEXT, *(style.tokens if style else ())}
        if missing := sorted(needed - added.keys()):
            raise UserError(
                f"The tokenizer of {folder} lacks {', '.join(missing)}. Copy the tokenizer files that belong to this "
                f"model{', or choose another data.conversation_style' * original}."
            )
        if isinstance(self._files, NativeFiles):
            self.check_token(CONTEXT, "image_token_id", self._files.context_id)
            bos = adds_bos(tokenizer)
        else:
            assert style and self.settings.style
            self.chat_template = chat_template(self.settings.style, newline=False)
            bos = style.starts_with_bos(tokenizer)
        self.start_ids = (tokenizer.bos_token_id,) if bos else ()
        self.media_marks = {CONTEXT: "image", VIDEO: "video"}
        self.placeholder_ids = {"image": added[CONTEXT], "video": added[CONTEXT]}
        # A template may put a role's token together from pieces, and then it does not show in its text.
        others = (VIDEO, "<|endoftext|>", *(token for each in STYLES.values() for token in each.tokens))
        self.control_ids = frozenset(added[name] for name in (*needed, *others) if name in added)

        self.pixel_mean, self.pixel_std = _in_levels(self.settings.mean), _in_levels(self.settings.std)
        patch = self._tiling.patch_size
        self.patch_format: PatchFormat = TileFormat(
            patch, 1, self.pixel_mean, self.pixel_std, patches=self._tiling.side // patch, merge=MERGE
        )

    def read_tokenizer(self, folder: Path) -> Any:
        return load_tokenizer(folder)

    def arrange(self, turns: list[Turn]) -> list[Turn]:
        return arranged(turns, self._style) if self._tiling.original and self._style else turns

    def media_plans(
        self,
        entries: Sequence[ImageEntry | VideoEntry],
        settings: Settings | None = None,
        rng: random.Random | None = None,
    ) -> Iterator[list[Visual]]:
        return _with_settings(self._tiling, settings).plans(entries, rng.getrandbits(64) if rng else None)

    def size_limits(self, images: Sequence[ImageEntry], settings: Settings) -> list[SizeLimit]:
        """Tiles follow an image's shape before its size, so it may get no more of them however many are allowed."""
        tiling = _with_settings(self._exported.tiling, settings)
        ample = replace(tiling, tiled=True, max_tiles=tiling.max_tiles + _MORE_TILES)
        key = "data.max_tiles" if settings.max_tiles is None else "the meta file's max_dynamic_patch"
        limits = []
        for image, visual in zip(images, next(tiling.plans(images, None)), strict=True):
            (larger,) = next(ample.plans([image], None))
            limits.append(SizeLimit(visual, key if larger.tokens > visual.tokens else "data.min_tiles"))
        return limits

    def lay_out(self, visual: Visual, in_document: bool = False) -> str:
        if visual.modality == "image":
            return _PICTURE
        return "\n".join(f"Frame{number + 1}: {_PICTURE}" for number in range(visual.grid[0]))

    def frames(self, visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
        return load_tiles(visual, members, self._tiling, background=tuple(map(int, self.pixel_mean)))

    def write_patches(self, visual: Visual, frames: list[torch.Tensor], out: torch.Tensor) -> None:
        patchify(frames, self._tiling.patch_size, MERGE, 1, out)

    def training_patches(self) -> Patches:
        return self._files.patches(self.settings)

    def served_patches(self) -> Patches:
        return self._files.patches(self._exported) | self._template_patches()

    def _template_patches(self) -> Patches:
        """Servers read a template, not config.json's name for a style. The released ones are their language models'."""
        if not self._tiling.original:
            return {}
        trained = text_template(str(self.settings.style), self.tokenizer.decode(list(self.start_ids)))
        if self._stored_template:
            agrees = self._prompt(self._stored_template) == self._prompt(trained)
        else:
            agrees = self.settings.style == self._files.settings.style
        return {} if agrees else {self._template_holder: {"chat_template": trained}}

    def _prompt(self, template: str) -> str | None:
        turns = [{"role": role, "content": " ? "} for role in ("user", "assistant", "user")]
        try:
            return self.tokenizer.apply_chat_template(
                turns, chat_template=template, add_generation_prompt=True, tokenize=False
            )
        except (TemplateError, TypeError):
            return None


def _with_settings(tiling: Tiling, settings: Settings | None) -> Tiling:
    if settings and settings.max_tiles is not None:
        tiling = replace(tiling, max_tiles=settings.max_tiles, fixed_tiles=True)
    if settings and settings.augment is not None:
        tiling = replace(tiling, augment=settings.augment)
    return tiling


def _in_levels(shares: Triple) -> Triple:
    red, green, blue = shares
    return 255 * red, 255 * green, 255 * blue
