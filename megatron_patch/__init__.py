"""Train vision-language models on Megatron-Core, with an Energon data pipeline."""

import importlib
from typing import TYPE_CHECKING, Any

from megatron_patch.errors import UserError
from megatron_patch.version import __version__

if TYPE_CHECKING:
    from megatron_patch.api import open_loader
    from megatron_patch.inference.captioning.loading import load_captioner
    from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
    from megatron_patch.tasks.chat.sample import ChatMLSample

__all__ = ["ChatMLSample", "ChatTaskEncoder", "UserError", "__version__", "load_captioner", "open_loader"]
_HOMES = {
    "ChatMLSample": "tasks.chat.sample",
    "ChatTaskEncoder": "tasks.chat.encoder",
    "load_captioner": "inference.captioning.loading",
    "open_loader": "api",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` never imports torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
