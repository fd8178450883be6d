"""The `data.*` keys that a trained model is used with."""

from collections.abc import Sequence

from megatron_patch.config.data import TILE_KEYS, DataConfig
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.locate import context_length
from megatron_patch.models.source import ModelSource

#: These decide how media are shown. The others are about training.
KEYS = (
    *("seq_length", "max_pixels", "video_max_pixels", "video_max_frames", "video_fps", "decode", "swap_red_blue"),
    *(key for key in TILE_KEYS if key != "augment"),
)


def check_settings(settings: Sequence[str]) -> None:
    for setting in settings:
        key, equals, _ = setting.partition("=")
        if not equals:
            raise UserError(f"Expected key=value, such as data.max_pixels=200704, but got {setting!r}.")
        parse_config([setting])
        if key.strip().lower() not in (f"data.{name}" for name in KEYS):
            raise UserError(f"{key} is for training. The keys that apply here are data.{{{', '.join(KEYS)}}}.")


def data_settings(source: ModelSource, settings: Sequence[str] = ()) -> DataConfig:
    """A model is shown what its own files ask for, as under a server, wherever it lies."""
    return parse_config([f"data.seq_length={context_length(source.location)}", *settings]).data
