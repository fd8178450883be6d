"""The files in which a checkpoint keeps its chat template, its stop tokens and its processors' settings."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.descriptions import (
    GENERATION_FILE,
    IMAGE_FILE,
    NESTED_FILE,
    PROCESSOR_FILES,
    VIDEO_FILE,
    JsonObject,
    Patches,
    read_templates,
)
from megatron_patch.config.data import DataConfig
from megatron_patch.data.record import Settings
from megatron_patch.errors import UserError
from megatron_patch.files import read_json

logger = logging.getLogger(__name__)

NO_ROW = 2**40  #: a `seq_length` that nothing fills

type Triple = tuple[float, float, float]


@contextmanager
def reading_files(folder: Path) -> Iterator[None]:
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} has no config.json. Point model.path at a whole checkpoint.")
    try:
        yield
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"The config, tokenizer or processor files of {folder} are missing or damaged. "
            f"Copy them from the original checkpoint. transformers says: {error}"
        ) from None


def read_template(folder: Path) -> str | None:
    return read_templates(folder).get("default")


def without_row(data: DataConfig) -> DataConfig:
    """Under these keys no budget is cut down to fit a row, so each is the user's or else the checkpoint's."""
    return replace(data, seq_length=NO_ROW)


def read_stored(folder: Path) -> dict[str, JsonObject]:
    """Read at the start, because the folder may be gone by the time of the export."""
    files = (folder / name for name in PROCESSOR_FILES)
    return {file.name: json.loads(file.read_bytes()) for file in files if file.is_file()}


def place_patches(
    stored: dict[str, JsonObject], image: JsonObject, video: JsonObject, new_video_file: JsonObject | None
) -> dict[str, JsonObject]:
    """File name -> top-level keys to set, so that the two processors change by these keys wherever they are stored.

    `new_video_file` is None for a model that takes no video.
    """
    nested = stored.get(NESTED_FILE, {})
    changes = {"image_processor": image, "video_processor": video}
    patches = {NESTED_FILE: {key: nested[key] | keys for key, keys in changes.items() if keys and key in nested}}
    if IMAGE_FILE in stored:
        patches[IMAGE_FILE] = image
    if VIDEO_FILE in stored:
        patches[VIDEO_FILE] = video
    elif new_video_file is not None and "video_processor" not in nested and (image or video):
        # Videos took their settings from the image file, and now need a whole file of their own.
        inherited = {k: v for k, v in stored.get(IMAGE_FILE, {}).items() if k not in ("image_processor_type", "size")}
        patches[VIDEO_FILE] = inherited | new_video_file | video
    return {name: keys for name, keys in patches.items() if keys}


def pixel_statistics(processor: Any) -> tuple[Triple, Triple]:
    """Mean and deviation in 0-255 units, with the processor's rescaling folded in."""
    scale = 1 / processor.rescale_factor if processor.do_rescale else 1.0

    def per_channel(value: Any) -> Triple:
        red, green, blue = [value] * 3 if isinstance(value, int | float) else value
        return red * scale, green * scale, blue * scale

    if not processor.do_normalize:
        return per_channel(0.0), per_channel(1.0)
    return per_channel(processor.image_mean), per_channel(processor.image_std)


def warn_of_unused(settings: Settings | None) -> None:
    """For the families that ignore a meta file's settings."""
    if settings and (settings.max_tiles or settings.augment):
        _warn_once("A dataset sets max_dynamic_patch or data_augment. They are for InternVL, and have no effect here.")


_warn_once = cache(logger.warning)


_ANSWER = "[[answer]]"
_EXCHANGE = [
    {"role": role, "content": [{"type": "text", "text": text}]}
    for role, text in (("user", "?"), ("assistant", _ANSWER))
]


class StopTokens:
    """An export stops at the tokens with which training ends an answer and a document."""

    def __init__(self, folder: Path) -> None:
        if (folder / GENERATION_FILE).exists():
            self._stored, self._from_config = read_json(folder / GENERATION_FILE), {}
        else:  # transformers then takes these from config.json, which a new file would outrank
            config = read_json(folder / "config.json")
            sections = (config.get("text_config") or config.get("llm_config") or {}, config)
            names = ("bos_token_id", "eos_token_id", "pad_token_id")
            found = {name: each[name] for each in sections for name in names if each.get(name) is not None}
            self._stored = self._from_config = found

    def patches(self, tokenizer: Any, template: str | None, end_of_document_id: int | None) -> Patches:
        own = self._stored.get("eos_token_id")
        stops = [own] if isinstance(own, int) else own or []
        trained = dict.fromkeys([_end_of_turn(tokenizer, template) if template else None, end_of_document_id])
        missing = [token for token in trained if token is not None and token not in stops]
        if not (missing or self._from_config):
            return {}
        return {GENERATION_FILE: self._from_config | {"eos_token_id": [*stops, *missing]}}


def _end_of_turn(tokenizer: Any, template: str) -> int | None:
    """None for a template that cannot hold a chat, with which only documents train."""
    try:
        rendered = tokenizer.apply_chat_template(_EXCHANGE, chat_template=template, tokenize=False)
    except Exception:  # a template's expressions can raise any type
        return None
    added = {token_id for token, token_id in tokenizer.get_added_vocab().items() if token.strip()}
    after = tokenizer.encode(rendered.partition(_ANSWER)[2], add_special_tokens=False)
    return next((token for token in after if token in added), None)
