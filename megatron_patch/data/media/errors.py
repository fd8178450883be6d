"""The error for a media file that cannot be trained on, and the limits that its header is held to."""

MAX_IMAGE_PIXELS = 160_000_000  #: above a 150-megapixel camera, and below the size at which Pillow refuses
MAX_FRAME_PIXELS = 8192 * 4320  #: 8K video
MAX_METADATA_BYTES = 256 << 20  #: of a PNG, unpacked; editors' histories reach tens of megabytes
MAX_FRAMES = 1_000_000  #: nine hours at 30 frames a second
MAX_ASPECT_RATIO = 200  #: where transformers' Qwen processors give up


class MediaError(Exception):
    """`reason` completes the sentence "The file ...". It holds no sizes, so that equal causes count together."""

    def __init__(self, reason: str, detail: str = "", remedy: str = "") -> None:
        super().__init__(reason, detail, remedy)
        self.reason = reason
        self.detail = detail
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


def check_size(width: int, height: int, max_pixels: int = MAX_IMAGE_PIXELS, any_aspect: bool = False) -> None:
    size = f"{width}x{height}"
    if min(width, height) < 1:
        raise MediaError("has no pixels", size)
    if width * height > max_pixels:
        raise MediaError(f"has more than {max_pixels:,} pixels", size)
    if not any_aspect and max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise MediaError(f"has an aspect ratio above {MAX_ASPECT_RATIO}", size)


def check_frame_count(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise MediaError(f"has more than {MAX_FRAMES:,} frames")
