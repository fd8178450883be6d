"""Qwen3.5 takes Qwen3-VL's inputs, but transformers' model takes no packs."""

from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

import torch

from megatron_patch.config.data import DataConfig
from megatron_patch.data.media.patch_format import PatchFormat
from megatron_patch.errors import UserError
from megatron_patch.families.qwen3_vl.inputs import Qwen3VLInputs


class _UnpackedFormat(PatchFormat):
    def packed_positions(self, restarting: torch.Tensor, positions: torch.Tensor) -> NoReturn:
        raise UserError(
            "transformers' Qwen3.5 cannot take this batch: its DeltaNet layers would carry their state from one "
            "packed sample into the next. Turn packing off for it."
        )


class Qwen35Inputs(Qwen3VLInputs):
    def __init__(self, folder: Path, data: DataConfig) -> None:
        super().__init__(folder, data)
        self.patch_format = _UnpackedFormat(**asdict(self.patch_format))
