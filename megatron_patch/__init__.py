"""Train vision-language models on Megatron-Core, with an Energon data pipeline."""

import importlib
from typing import TYPE_CHECKING, Any

from megatron_patch.errors import UserError
from megatron_patch.registry import (
    Dialect,
    load_plugins,
    register_callback,
    register_command,
    register_dialect,
    register_family,
    register_metric,
    register_payload,
    register_task,
)
from megatron_patch.version import __version__

if TYPE_CHECKING:
    from megatron_patch.api import evaluate, load_model, open_loader, plan, train
    from megatron_patch.config.keys import Keys, key
    from megatron_patch.data.record import Payload
    from megatron_patch.models.attachment import Attachment
    from megatron_patch.models.family import Family
    from megatron_patch.models.inputs import ChatInputs
    from megatron_patch.regions.captioning.loading import load_captioner
    from megatron_patch.tasks.base import Losses, Task
    from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
    from megatron_patch.tasks.chat.samples import ChatMLSample
    from megatron_patch.tasks.chat.task import ChatTask
    from megatron_patch.training.callbacks import Callback, Run

__all__ = [
    "Attachment",
    "Callback",
    "ChatInputs",
    "ChatMLSample",
    "ChatTask",
    "ChatTaskEncoder",
    "Dialect",
    "Family",
    "Keys",
    "Losses",
    "Payload",
    "Run",
    "Task",
    "UserError",
    "__version__",
    "evaluate",
    "key",
    "load_captioner",
    "load_model",
    "load_plugins",
    "open_loader",
    "plan",
    "register_callback",
    "register_command",
    "register_dialect",
    "register_family",
    "register_metric",
    "register_payload",
    "register_task",
    "train",
]

_HOMES = {
    "Attachment": "models.attachment",
    "Callback": "training.callbacks",
    "ChatInputs": "models.inputs",
    "ChatMLSample": "tasks.chat.samples",
    "ChatTask": "tasks.chat.task",
    "ChatTaskEncoder": "tasks.chat.encoder",
    "Family": "models.family",
    "Keys": "config.keys",
    "Losses": "tasks.base",
    "Payload": "data.record",
    "Run": "training.callbacks",
    "Task": "tasks.base",
    "evaluate": "api",
    "key": "config.keys",
    "load_captioner": "regions.captioning.loading",
    "load_model": "api",
    "open_loader": "api",
    "plan": "api",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` never imports torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
