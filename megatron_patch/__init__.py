"""Train vision-language models on Megatron-Core, with an Energon data pipeline."""

from typing import TYPE_CHECKING, Any

from megatron_patch.errors import UserError

if TYPE_CHECKING:
    from megatron_patch.api import open_loader

__version__ = "0.1.0"
__all__ = ["UserError", "__version__", "open_loader"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` never imports torch.
    if name == "open_loader":
        from megatron_patch.api import open_loader

        return open_loader
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
