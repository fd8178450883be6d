"""The `data.*` keys."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from megatron_patch.config.keys import Amount, Fraction, Limit, Positive, Section, Whole, key
from megatron_patch.errors import UserError

#: They say how annotation files are read, and mean nothing for other datasets.
READING_KEYS = ("question", "answer", "image", "system", "media_root")
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _as_option(written: Any) -> Any:
    """No key declares its type, so its spelling does."""
    with suppress(ValueError, TypeError, RecursionError):
        if isinstance(number := json.loads(written), int | float):
            return number
    return _SWITCH_WORDS.get(str(written).strip().lower(), written)


Option = Annotated[bool | int | float | str, BeforeValidator(_as_option)]


@dataclass
class DataConfig(Section):
    section = "data"

    path: str | list[str] | None = key(
        None,
        "Shards, another dataset, a blend, or annotations, which are sharded once into run.dir: a file, a folder, a "
        "pattern or hf://datasets/OWNER/NAME. [A,B] mixes several, and A#500 takes the first 500 rows of each split.",
        affects="place",
        traits=("path",),
    )
    weights: list[Amount] = key(
        [], "Each data.path's share of the samples. By default an epoch takes each sample once.", affects="order"
    )
    val_path: str | list[str] | None = key(
        None,
        "As data.path, to validate on in place of its validation rows: the val split, or else test, or else all.",
        affects="place",
        traits=("path",),
    )
    shuffle: bool = key(True, "Shuffles the whole dataset anew for each pass.", affects="order")
    packing: bool = key(
        False, "Fills each row with several samples, for pre-training.", affects="rows", traits=("published",)
    )
    packing_buffer: Limit = key(128, "How many rows' worth of tokens are packed at a time.", affects="rows")
    seq_length: Annotated[int, Field(ge=2)] = key(
        4096,
        "The most tokens in a sample, a pack, and by default a forward pass.",
        affects="rows",
        traits=("published",),
    )
    val_fraction: Fraction = key(0.0, "The share held out of each annotation file or folder in data.path.")
    workers: Whole = key(2, "Loader processes per data-parallel rank. It never changes the batches.", affects="machine")
    max_pixels: Limit | None = key(
        None, "Per image. By default the checkpoint's, shrunk to fit a row.", affects="rows", traits=("published",)
    )
    min_pixels: Limit | None = key(
        None,
        "Per image. Smaller ones are enlarged, and none gives way below it. By default the checkpoint's.",
        affects="rows",
        traits=("published",),
    )
    video_max_pixels: Limit | None = key(
        None,
        "Per frame. By default the checkpoint's, shrunk to fit a row, and at most data.max_pixels.",
        affects="rows",
        traits=("published",),
    )
    video_max_frames: Limit | None = key(
        None, "Per video. By default the checkpoint's, shrunk to fit a row.", affects="rows", traits=("published",)
    )
    video_fps: Positive | None = key(
        None, "Frames sampled per second. By default the checkpoint's, or 2.", affects="rows", traits=("published",)
    )
    max_skipped: Annotated[float, Field(ge=0, le=1)] = key(
        0.05, "A larger share of skipped samples, in training or in validation, stops the run.", affects="machine"
    )
    decode: Literal["exact", "fast"] = key(
        "exact",
        "`fast` scales large JPEGs down as it decodes them, so pixels differ from transformers'.",
        traits=("published",),
    )
    balance: bool = key(True, "Balances each step's rows over the ranks and micro-batches by their estimated cost.")
    swap_red_blue: bool | None = key(
        None, "Required for Pai-Megatron-Patch's shards, whose converter stores the two swapped."
    )
    streams: Limit | None = key(None, "Never needed. If it is set, a new run's number of samplers divides it.")
    resampling: bool = key(False, "Draws the datasets of a meta file by the square roots of their sizes.")
    max_tiles: Limit | None = key(
        None,
        "Per image, for models that cut tiles; 1 turns that off. By default the checkpoint's, shrunk to fit a row.",
        affects="rows",
        traits=("published",),
    )

    template_options: dict[str, Option] = key(
        {},
        "Variables that the chat template reads, such as data.template_options.enable_thinking=false. "
        "An export keeps them as its defaults.",
        affects="rows",
    )
    last_answer_only: bool = key(
        False, "Trains only each conversation's last assistant turn. The others are context.", affects="rows"
    )
    keep_whitespace: bool = key(
        False,
        "Keeps the white space around a text even where the chat template trims it, as runs of earlier releases do.",
        affects="rows",
    )

    question: str | None = key(
        None, "Builds each row's question from its columns, as `shard --question` does.", affects="order"
    )
    answer: str | None = key(None, "Builds each row's answer, as `shard --answer` does.", affects="order")
    image: list[str] = key([], "The columns that hold each row's images or videos.", affects="order")
    system: str | None = key(None, "The system prompt of every conversation in the annotation files.", affects="order")
    media_root: list[str] = key(
        [], "Folders that the annotation files' media paths start from.", affects="place", traits=("path",)
    )
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = key(
        None, "Of 16-bit images that do not state theirs.", affects="order"
    )

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or []

    @property
    def val_paths(self) -> list[str]:
        return [self.val_path] if isinstance(self.val_path, str) else self.val_path or []

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """Stops at the first of these keys that is set."""
        for name in keys:
            if getattr(self, name) is not None:
                raise UserError(f"data.{name} cannot be used: {reason}.")
