"""How one image or video will be shown to a model, decided before it is decoded."""

from dataclasses import dataclass
from typing import Literal

Modality = Literal["image", "video"]


@dataclass(frozen=True)
class Visual:
    modality: Modality
    members: tuple[str, ...]  #: the image, the chosen frames of a list, or one video file
    frame_indices: tuple[int, ...] | None  #: the chosen frames of a video file
    source_size: tuple[int, int]  #: upright height and width, as the record gives them
    size: tuple[int, int]  #: height and width after resizing
    grid: tuple[int, int, int]  #: patches in time, height and width
    tokens: int
    seconds_per_grid: float = 0.0  #: between two steps of a video's time axis, at the rate actually sampled
    source_frames: int | None = None  #: in a video file, as the record gives them


@dataclass(frozen=True)
class PatchFormat:
    """What turns uint8 patches into the inputs of the transformers model."""

    patch_size: int
    temporal_patch_size: int
    mean: tuple[float, float, float]  #: in 0-255 units
    std: tuple[float, float, float]
    timed: bool  #: whether the model takes `second_per_grid_ts`
