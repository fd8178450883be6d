"""How one image or video will be shown to a model, decided before it is decoded."""

from dataclasses import dataclass
from typing import Any, Literal

from megatron_patch.data.record import VideoEntry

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
    timestamps: tuple[float, ...] = ()  #: of a video's chosen frames, in seconds
    duration: float = 0.0  #: of the whole video, in seconds, for a family that writes it
    tiles: tuple[int, int] | None = None  #: the columns and rows that `size` is cut into. A thumbnail may follow them
    padded: bool = False  #: whether it is centred on a square before it is resized
    jpeg_qualities: tuple[int, ...] = ()  #: of the round trip that augments each tile or frame
    bit_depth: int | None = None  #: as the record gives it. The encoder fills it in

    @staticmethod
    def of_video(video: VideoEntry, indices: tuple[int, ...], fps: float, *sizes: Any, **fields: Any) -> "Visual":
        """`indices` are the chosen frames, and `sizes` are `size`, `grid` and `tokens`."""
        source = (video.height, video.width)
        fields["timestamps"] = tuple(video.time_of(index, fps) for index in indices)
        if video.container:
            fields["source_frames"] = video.frames
            return Visual("video", video.members, indices, source, *sizes, **fields)
        return Visual("video", tuple(video.members[index] for index in indices), None, source, *sizes, **fields)

    def canvas(self) -> tuple[int, int, int, int]:
        """The height and width that are resized, and the source's top and left in them."""
        height, width = self.source_size
        side = max(height, width)
        return (side, side, (side - height) // 2, (side - width) // 2) if self.padded else (height, width, 0, 0)

    def to_unit(self, x: float, y: float) -> tuple[float, float]:
        """A place in the upright source, as shares of the width and height that the model sees."""
        height, width, top, left = self.canvas()
        return (x + left) / width, (y + top) / height

    def from_unit(self, x: float, y: float) -> tuple[float, float]:
        height, width, top, left = self.canvas()
        return x * width - left, y * height - top
