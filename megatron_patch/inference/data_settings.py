"""The `data.*` keys that a trained model is used with."""

from collections.abc import Sequence

from megatron_patch.config.data import DataConfig
from megatron_patch.config.keys import declared
from megatron_patch.config.parse import parse_config
from megatron_patch.errors import UserError
from megatron_patch.models.locate import context_length
from megatron_patch.models.source import ModelSource
from megatron_patch.registry import FAMILIES

#: These decide how media are shown. The others are about training.
_SHARED_KEYS = (
    "seq_length",
    "max_pixels",
    "video_max_pixels",
    "video_max_frames",
    "video_fps",
    "decode",
    "swap_red_blue",
    "max_tiles",
)


def check_settings(settings: Sequence[str]) -> None:
    added = [key for entry in FAMILIES.values() for group in entry.keys for key in declared(group).values()]
    of_families = [key.field for key in added if key.group.section == "data" and "random" not in key.traits]
    names = list(dict.fromkeys([*_SHARED_KEYS, *of_families]))
    for setting in settings:
        key, equals, _ = setting.partition("=")
        if not equals:
            raise UserError(f"Expected key=value, such as data.max_pixels=200704, but got {setting!r}.")
        parse_config([setting])
        if key.strip().lower() not in (f"data.{name}" for name in names):
            raise UserError(f"{key} is for training. The keys that apply here are data.{{{', '.join(names)}}}.")


def data_settings(source: ModelSource, settings: Sequence[str] = ()) -> DataConfig:
    """A model is shown what its own files ask for, as under a server, wherever it lies."""
    return parse_config([f"data.seq_length={context_length(source.location)}", *settings]).data
