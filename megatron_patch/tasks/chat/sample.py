"""A sample on its way to a batch: as stored, tokenised, and with pixels."""

from collections.abc import Mapping
from dataclasses import field

import numpy as np
import torch
from megatron.energon import Sample, VQASample, edataclass
from PIL import Image

from megatron_patch.data.media.image import upright_rgb
from megatron_patch.data.media.pixels import Member, image_tensor
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn
from megatron_patch.data.skips import Skip


@edataclass
class ChatMLSample(Sample):
    """A conversation, a question with answers, or a document."""

    record: Record
    members: Mapping[str, Member]  #: the media that the record names


@edataclass
class TokenizedSample(Sample):
    """Everything but the pixels."""

    ids: np.ndarray  #: int32 [length], with a placeholder for every token of every visual
    labelled: np.ndarray  #: bool [length]: the tokens that the model learns to predict
    spans: list[tuple[int, Visual]]  #: each visual, after the index of its first placeholder
    shrunk: bool
    members: Mapping[str, Member]
    counts: dict[str, int] = field(default_factory=dict)  #: of what was left out of it, by kind

    @property
    def length(self) -> int:
        return len(self.ids)


@edataclass
class EncodedSample(Sample):
    """One row: a sample, or several that are packed."""

    text: np.ndarray  #: [length]
    target: np.ndarray  #: [length], shifted within each sample
    positions: np.ndarray  #: [3, length], from 0 in each sample
    visuals: list[tuple[Visual, list[torch.Tensor]]]  #: each with its resized frames
    sample_lengths: list[int]


def from_vqa(sample: VQASample) -> ChatMLSample:
    """`<image>` in the question marks the image's place; without it the image comes first."""
    before, *after = sample.context.split("<image>")
    if len(after) > 1:
        raise Skip("media_mismatch", f"its question marks {len(after)} places for one image")
    parts = (before, Slot("image"), after[0]) if after else (Slot("image"), before)
    pixels = _uint8_pixels(sample.image)
    answers = [] if sample.answers is None else sample.answers
    weights = [] if sample.answer_weights is None else sample.answer_weights
    record = Record(
        id=sample.__key__,
        source="VQASample",
        row=1,
        kind="vqa",
        turns=(Turn("user", parts),),
        images=(ImageEntry("image", width=pixels.shape[2], height=pixels.shape[1]),),
        answers=tuple(map(str, answers if isinstance(answers, list | tuple) else [answers])),
        answer_weights=tuple(map(float, weights)),
    )
    return ChatMLSample.derive_from(sample, record=record, members={"image": pixels})


def _uint8_pixels(image: torch.Tensor | Image.Image | bytes) -> torch.Tensor:
    if isinstance(image, bytes):
        return image_tensor(image)
    if isinstance(image, Image.Image):
        return torch.from_numpy(np.array(upright_rgb(image))).permute(2, 0, 1)
    if image.ndim != 3 or image.shape[0] not in (1, 3):
        raise Skip("bad_media", f"its image has the shape {tuple(image.shape)}, not [3, height, width]")
    if image.is_floating_point():  # Energon's default decoder gives levels from 0 to 1
        if image.min() < 0 or image.max() > 1:
            raise Skip("bad_media", "its image has floating-point levels outside 0 to 1")
        image = (image * 255).round()
    return image.to(torch.uint8).expand(3, -1, -1)
