"""A model's name and a caller's keywords to what the chat task's encoder is built from."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.config.parse import parse_data_keys
from megatron_patch.config.schema import Config, ModelConfig
from megatron_patch.errors import UserError
from megatron_patch.models.describing import locate_start
from megatron_patch.models.locate import context_length
from megatron_patch.tasks.chat.inputs import ChatInputs

#: The keys that our sampler reads, and what does their job under Energon's loaders.
_SAMPLER_KEYS = {
    "path": "Give the path to get_train_dataset or get_val_dataset",
    "shuffle": "Give get_train_dataset shuffle_buffer_size and max_samples_per_sequence",
    "packing": "Give get_train_dataset a packing_buffer_size, or none",
    "packing_buffer": "Give get_train_dataset a packing_buffer_size, which counts samples",
    "val_fraction": "Hold rows out with `megatron-patch shard --val-fraction`",
    "workers": "Give WorkerConfig num_workers",
    "balance": "Remove it, since each rank reads its own share",
    "streams": "Remove it, since each worker is a stream",
    "resampling": "Give each dataset a weight in a metadataset",
}
_ENCODER_KEYS = [field.name for field in fields(DataConfig) if field.name not in _SAMPLER_KEYS]


def refuse_sampler_keys(keys: Mapping[str, Any]) -> None:
    for key in keys:
        if key in _SAMPLER_KEYS:
            raise UserError(f"{key} cannot take effect under Energon's loaders. {_SAMPLER_KEYS[key]}.")


def open_inputs(model: str | Path, keys: Mapping[str, Any]) -> tuple[ChatInputs, DataConfig]:
    """`keys` are the encoder's `data.*` keys without the prefix. `seq_length` defaults to the model's context."""
    given = {key: value for key, value in keys.items() if (key, value) != ("seq_length", None)}
    config = parse_data_keys(given, _ENCODER_KEYS)
    location = locate_start(Config(model=ModelConfig(path=str(model))))
    if "seq_length" not in given:
        config.seq_length = context_length(location)
    return location.family.inputs(location.files, config), config
