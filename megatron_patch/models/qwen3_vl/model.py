"""Qwen3-VL on Megatron-Core."""

from collections.abc import Sequence

from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.decoder import VisionLanguageModel
from megatron_patch.models.qwen3_vl.config import DeepStackShape
from megatron_patch.models.qwen3_vl.vision import DeepStackTower
from megatron_patch.runtime.groups import Groups


def build_model(
    architecture: Architecture, groups: Groups, chunk: int, pixel_mean: Sequence[float], pixel_std: Sequence[float]
) -> VisionLanguageModel:
    tower = architecture.tower
    assert isinstance(tower, DeepStackShape)
    return VisionLanguageModel(
        architecture.decoder, groups, chunk, lambda: DeepStackTower(tower, groups, pixel_mean, pixel_std)
    )
