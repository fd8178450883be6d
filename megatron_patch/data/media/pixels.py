"""Media to uint8 tensors, level for level as transformers' torchvision backend resizes them."""

import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2.functional import InterpolationMode, resize

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import decode_image, open_image, upright_turn
from megatron_patch.data.media.video import decode_frames
from megatron_patch.data.media.visual import Visual

#: A file's bytes, or an image that is already decoded to uint8 [3, height, width].
type Member = bytes | torch.Tensor


def load_frames(visual: Visual, members: Mapping[str, Member]) -> list[torch.Tensor]:
    """uint8 [3, height, width] each. Frames are resized as they are decoded, so only one is ever at full size."""
    frames = []
    for frame in _decode(visual, members):
        # A video's frames may change size; they all take the size planned from its first.
        if visual.modality == "image" and frame.shape[1:] != visual.source_size:
            raise MediaError("has another size than its record says", visual.members[0])
        frames.append(resize(frame, list(visual.size), InterpolationMode.BICUBIC, antialias=True))
    return frames


def patchify(frames: list[torch.Tensor], patch_size: int, merge_size: int, temporal_patch_size: int) -> torch.Tensor:
    """[patches, 3 * temporal * patch * patch], with the patches that merge into one token next to each other.

    The last frame is repeated to fill the last temporal patch.
    """
    frames = frames + frames[-1:] * (-len(frames) % temporal_patch_size)
    rows, columns = (side // (patch_size * merge_size) for side in frames[0].shape[1:])
    steps = len(frames) // temporal_patch_size
    shape = (steps, rows, columns, merge_size, merge_size, 3, temporal_patch_size, patch_size, patch_size)
    patches = torch.empty(shape, dtype=torch.uint8)
    for number, frame in enumerate(frames):
        step, within = divmod(number, temporal_patch_size)
        blocks = frame.reshape(3, rows, merge_size, patch_size, columns, merge_size, patch_size)
        patches[step, :, :, :, :, :, within] = blocks.permute(1, 4, 2, 5, 0, 3, 6)
    return patches.view(-1, 3 * temporal_patch_size * patch_size**2)


def image_tensor(data: bytes) -> torch.Tensor:
    """Upright uint8 [3, height, width]."""
    with open_image(data) as image:
        if image.format == "JPEG" and image.mode == "RGB" and upright_turn(image) is None:
            # The same levels as Pillow gives, without its two copies. Pillow judges whatever this decoder refuses.
            try:
                with warnings.catch_warnings(action="ignore"):  # the bytes are read-only, and only read
                    return decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), ImageReadMode.RGB)
            except RuntimeError:
                pass
    return _channels_first(np.array(decode_image(data)))


def _decode(visual: Visual, members: Mapping[str, Member]) -> Iterator[torch.Tensor]:
    for name in visual.members:
        if name not in members:
            raise MediaError("is missing from its shard", name)
        member = members[name]
        if isinstance(member, torch.Tensor):
            yield member
        elif visual.frame_indices is None:
            yield image_tensor(member)
        else:
            yield from map(_channels_first, decode_frames(member, visual.frame_indices))


def _channels_first(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)
