"""InternVL on Megatron-Core."""

from collections.abc import Sequence

from megatron_patch.models.common.decoder import VisionLanguageModel
from megatron_patch.models.internvl.config import InternVLArchitecture
from megatron_patch.models.internvl.vision import InternViT
from megatron_patch.runtime.groups import Groups


def build_model(
    architecture: InternVLArchitecture,
    groups: Groups,
    chunk: int,
    pixel_mean: Sequence[float],
    pixel_std: Sequence[float],
    drop_path: float = 0.0,
) -> VisionLanguageModel:
    tower = architecture.tower
    return VisionLanguageModel(
        architecture.decoder, groups, chunk, lambda: InternViT(tower, groups, pixel_mean, pixel_std, drop_path)
    )
