"""The one call that loads a region captioner."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megatron_patch.errors import UserError
from megatron_patch.runtime.process import gpu_count, silence_expected_warnings

if TYPE_CHECKING:
    from megatron_patch.regions.captioning.captioner import TrainedCaptioner


def load_captioner(path: str | Path, device: str = "auto", dtype: torch.dtype = torch.float32) -> "TrainedCaptioner":
    """From an export, a hub id, a checkpoint or a run folder. `dtype` is the language model's."""
    if str(device).startswith("cuda") and not gpu_count():
        raise UserError(f'device="{device}", but PyTorch sees no GPU. Use device="cpu", or check the driver.')
    silence_expected_warnings()  # before Megatron is imported
    from megatron_patch.regions.captioning.captioner import TrainedCaptioner, open_captioner

    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return TrainedCaptioner(open_captioner(str(path)), torch.device(device), dtype)
