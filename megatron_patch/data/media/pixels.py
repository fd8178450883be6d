"""Media to uint8 tensors, level for level as transformers' torchvision backend resizes them unless `fast` is set."""

import threading
from collections.abc import Iterator, Mapping

import numpy as np
import simplejpeg
import torch
from PIL import Image
from torch.nn.functional import interpolate
from torchvision.transforms.v2.functional import InterpolationMode, resize

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import SIDEWAYS, decode_image, open_image, upright_rgb, upright_turn
from megatron_patch.data.media.video import decode_frames
from megatron_patch.data.media.visual import Visual

#: A file's bytes, or an image that is already decoded to uint8 [3, height, width].
type Member = bytes | torch.Tensor

#: For each reduction, how many times the final size must still remain (an eighth saves little more). The decoder only
#: averages blocks, so the bicubic filter needs pixels to spare. With these a photograph is off by under one level.
_HEADROOM = {4: 3.0, 2: 1.7}
_MOST_SCRATCH_BYTES = 2**27

_scratch = threading.local()


def load_frames(visual: Visual, members: Mapping[str, Member], fast: bool = False) -> list[torch.Tensor]:
    """uint8 [3, height, width] each. Frames are resized as they are decoded, so only one is ever at full size.

    With `fast`, a JPEG that is much larger than needed is scaled down by its decoder. Nothing else changes.
    """
    frames = []
    for name in visual.members:
        member = members.get(name)
        is_picture = visual.frame_indices is None
        if is_picture and isinstance(member, bytes) and (frame := _resized_jpeg(member, visual, fast)) is not None:
            frames.append(frame)
        else:
            frames += (resized(frame, visual.size) for frame in source_frames(name, visual, members))
    return frames


def source_frames(name: str, visual: Visual, members: Mapping[str, Member]) -> Iterator[torch.Tensor]:
    """What the visual takes from one of its members, upright and at full size."""
    if name not in members:
        raise MediaError("is missing from its shard", name)
    for frame in _decode(members[name], visual):
        # A video's frames may change size; they all take the size planned from its first.
        if visual.modality == "image" and frame.shape[1:] != visual.source_size:
            raise MediaError("has another size than its record says", name)
        yield frame


def resized(frame: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    return resize(frame, list(size), InterpolationMode.BICUBIC, antialias=True)


def patchify(
    frames: list[torch.Tensor], patch_size: int, merge_size: int, temporal_patch_size: int, out: torch.Tensor
) -> None:
    """Fills `out`, [patches, 3 * temporal * patch * patch], with the patches of one token next to each other.

    The last frame is repeated to fill the last temporal patch.
    """
    frames = frames + frames[-1:] * (-len(frames) % temporal_patch_size)
    rows, columns = (side // (patch_size * merge_size) for side in frames[0].shape[1:])
    line = f"V{patch_size}"  # one colour of one line of a patch, moved as a single item
    patches = (
        out.numpy().view(line).reshape(-1, rows, columns, merge_size, merge_size, 3, temporal_patch_size, patch_size)
    )
    for number, frame in enumerate(frames):
        step, within = divmod(number, temporal_patch_size)
        # A row of tokens at a time stays in the cache, and two copies with long inner loops beat one with short ones.
        for row, strip in enumerate(frame.permute(1, 2, 0).numpy().reshape(rows, -1, 3)):
            lines = np.ascontiguousarray(strip.T).view(line).reshape(3, merge_size, patch_size, columns, merge_size)
            patches[step, row, :, :, :, :, within] = lines.transpose(3, 1, 4, 0, 2)


def image_tensor(data: bytes, bit_depth: int | None = None) -> torch.Tensor:
    """Upright uint8 [3, height, width]. `bit_depth` is the record's."""
    if bit_depth is not None:
        return from_pillow(decode_image(data, bit_depth=bit_depth))
    with open_image(data) as image:
        pixels = decode_jpeg(data, image) if is_plain_jpeg(image) and upright_turn(image) is None else None
        return _channels_first(np.array(upright_rgb(image)) if pixels is None else pixels)


def to_pillow(frame: torch.Tensor) -> Image.Image:
    return Image.fromarray(frame.permute(1, 2, 0).numpy())


def from_pillow(image: Image.Image) -> torch.Tensor:
    return _channels_first(np.array(image))


def _resized_jpeg(data: bytes, visual: Visual, fast: bool) -> torch.Tensor | None:
    """The finished frame, by way of the scratch memory. None for a file that has to take the general path."""
    reduction = choose_reduction(visual.source_size, visual.size) if fast else 1
    if visual.size == visual.source_size or not data.startswith(b"\xff\xd8"):
        return None
    with open_image(data) as image:
        turn = upright_turn(image)
        if not is_plain_jpeg(image) or (turn is not None and reduction == 1):  # resizing first would round differently
            return None
        order = -1 if turn in SIDEWAYS else 1
        stored, target = visual.source_size[::order], visual.size[::order]
        pixels = decode_jpeg(data, image, reduction, scratch=True) if stored == (image.height, image.width) else None
    if pixels is None:
        return None
    if reduction == 1:
        return resized(_channels_first(pixels), visual.size)
    # The last row and column may lie partly outside the picture, so scales taken from the array's size would shift
    # everything. torch rounds the output's size down, hence the margin.
    scales = [new * reduction / old + 1e-9 for old, new in zip(stored, target, strict=True)]
    batch = torch.from_numpy(pixels).view(1, *pixels.shape).permute(0, 3, 1, 2)  # strides that say "channels last"
    frame = interpolate(batch, scale_factor=scales, mode="bicubic", antialias=True)[0]
    if turn is None:
        return frame
    return from_pillow(to_pillow(frame).transpose(turn))


def _decode(member: Member, visual: Visual) -> Iterator[torch.Tensor]:
    if isinstance(member, torch.Tensor):
        yield member
    elif visual.frame_indices is None:
        yield image_tensor(member, visual.bit_depth)
    else:
        yield from map(_channels_first, decode_frames(member, visual.frame_indices, visual.source_frames))


def _channels_first(pixels: np.ndarray) -> torch.Tensor:
    """A view: torch's vectorised resizer is fastest while the colours of a pixel stay together in memory."""
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def is_plain_jpeg(header: Image.Image) -> bool:
    """MPO is what cameras write when they append a preview."""
    return header.format in ("JPEG", "MPO") and header.mode in ("RGB", "L")


def choose_reduction(source: tuple[int, int], target: tuple[int, int]) -> int:
    ratio = min(old / new for old, new in zip(source, target, strict=True))
    return next((reduction for reduction, headroom in _HEADROOM.items() if ratio >= reduction * headroom), 1)


def decode_jpeg(data: bytes, header: Image.Image, reduction: int = 1, scratch: bool = False) -> np.ndarray | None:
    """uint8 [height, width, 3] as stored, with each side divided and rounded up. At full size it equals Pillow's.

    None for a file with any flaw, which is then Pillow's to judge. With `scratch`, the next call overwrites it.
    """
    width, height = (-(-side // reduction) for side in header.size)
    smallest = {"min_width": width, "min_height": height, "min_factor": reduction} if reduction > 1 else {}
    buffer = _scratch_memory(3 * width * height) if scratch else None
    try:
        pixels = simplejpeg.decode_jpeg(
            data, "RGB", fastdct=False, fastupsample=False, strict=True, buffer=buffer, **smallest
        )
    except ValueError:
        return None
    return pixels if pixels.shape[:2] == (height, width) else None


def _scratch_memory(size: int) -> np.ndarray | None:
    """This thread's. New memory for a large photograph would have to be faulted in and zeroed each time."""
    if size > _MOST_SCRATCH_BYTES:
        return None
    if len(getattr(_scratch, "memory", ())) < size:
        _scratch.memory = np.empty(size, np.uint8)
    return _scratch.memory
