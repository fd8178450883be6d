"""From the boxes and points of an image to SAM's masks, and to a text for each."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from megatron_patch.data.record import Corners
from megatron_patch.errors import UserError
from megatron_patch.inference.pictures import read_picture
from megatron_patch.regions.captioning.options import BoxPrompt, Options
from megatron_patch.regions.encoder import View, clip_box, plain_view
from megatron_patch.regions.front import sam_prompts

type Prompt = tuple[float, ...]  #: a box's x1, y1, x2, y2 or a point's x, y, in the image's pixels


@dataclass(frozen=True)
class Seen:
    """An image, encoded once for all of its regions."""

    image: Image.Image
    pixels: Tensor  #: SAM's input, [1, 3, side, side]
    features: Tensor  #: [1, channels, height, width]

    @property
    def view(self) -> View:
        return plain_view((self.image.height, self.image.width), self.pixels.shape[-1])

    def scaled(self, prompts: list[Prompt]) -> Tensor:
        """Boxes only or points only -> [prompts, 4 or 2] in the pixels of SAM's input"""
        view = self.view
        rows = [view.box(cast(Corners, prompt)) if len(prompt) == 4 else view.point(*prompt) for prompt in prompts]
        return torch.tensor(rows, dtype=torch.float32, device=self.pixels.device)


@dataclass(frozen=True)
class Segmenter:
    sam: Any
    processor: Any

    @torch.no_grad()
    def look(self, image: Image.Image) -> Seen:
        pixels = self.processor(image, return_tensors="pt")["pixel_values"].to(self.sam.device)
        return Seen(image, pixels, self.sam.get_image_embeddings(pixels))

    @torch.no_grad()
    def segment(self, seen: Seen, prompts: list[Prompt]) -> tuple[np.ndarray, np.ndarray]:
        """Masks, bool [prompts, 3, height, width], and SAM's estimate of each one's IoU, [prompts, 3]."""
        output, view = self.sam(image_embeddings=seen.features, **sam_prompts(seen.scaled(prompts)[None])), seen.view
        (masks,) = self.processor.post_process_masks(output.pred_masks, [view.source], [view.resized])
        return masks.cpu().numpy(), output.iou_scores[0].cpu().numpy()


def checked_box(values: Sequence[float], width: int, height: int) -> Prompt:
    """Clipped to the image."""
    left, top, right, bottom = box = _numbers(values, "box", "x1,y1,x2,y2")
    if left >= right or top >= bottom:
        raise UserError(f"The box {_text(box)} is empty. Give its corners as x1,y1,x2,y2, not a width and a height.")
    if clipped := clip_box((left, top, right, bottom), (height, width)):
        return clipped
    raise UserError(f"The box {_text(box)} lies outside the image of {width}x{height} pixels. Correct or remove it.")


def checked_point(values: Sequence[float], width: int, height: int) -> Prompt:
    x, y = point = _numbers(values, "point", "x,y")
    if not (0 <= x <= width and 0 <= y <= height):
        raise UserError(
            f"The point {_text(point)} lies outside the image of {width}x{height} pixels. Correct or remove it."
        )
    return point


def center_point(box: Prompt) -> Prompt:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def random_point_in_box(box: Prompt, rng: random.Random) -> Prompt:
    return rng.uniform(box[0], box[2]), rng.uniform(box[1], box[3])


def random_point_in_mask(box: Prompt, mask: np.ndarray, rng: random.Random) -> Prompt:
    rows, columns = mask.nonzero()
    if not len(rows):
        return center_point(box)
    chosen = rng.randrange(len(rows))
    return float(columns[chosen]), float(rows[chosen])


def _numbers(values: Sequence[float], kind: str, form: str) -> Prompt:
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != len(form.split(",")) or not all(map(math.isfinite, numbers)):
        raise UserError(f"{values!r} is not a {kind}. Give each as the numbers {form}, in pixels.")
    return numbers


def _text(prompt: Prompt) -> str:
    return ",".join(f"{value:g}" for value in prompt)


#: From a chunk's prompts and their masks to the candidate texts of each.
type Describe = Callable[[list[Prompt], np.ndarray], list[list[str]]]


@dataclass(frozen=True)
class RegionCaption:
    box: Prompt | None  #: as given, but clipped to the image
    point: Prompt | None  #: as given, or the one that stood in for the box
    candidates: list[str]
    masks: np.ndarray  #: bool [3, height, width]
    iou_scores: list[float]  #: SAM's estimate for each mask

    @property
    def best(self) -> int:
        return int(np.argmax(self.iou_scores))

    @property
    def mask(self) -> np.ndarray:
        return self.masks[self.best]

    @property
    def text(self) -> str:
        """That of the best mask, where each mask has its own."""
        return self.candidates[self.best if len(self.candidates) == len(self.masks) else 0]


class Captioner(ABC):
    def __init__(self, segmenter: Segmenter) -> None:
        self.segmenter = segmenter

    def caption(
        self,
        image: str | Path | Image.Image,
        boxes: Sequence[Sequence[float]] = (),
        points: Sequence[Sequence[float]] = (),
        **options: Any,
    ) -> list[RegionCaption]:
        """One result for each box, then one for each point. `options` are the fields of `Options`.

        A file is turned upright as its EXIF tag says. A PIL image is taken as it is.
        """
        picture = image.convert("RGB") if isinstance(image, Image.Image) else read_picture(Path(image))
        return list(self.each(picture, boxes, points, Options(**options)))

    def each(
        self, image: Image.Image, boxes: Sequence[Sequence[float]], points: Sequence[Sequence[float]], options: Options
    ) -> Iterator[RegionCaption]:
        """A chunk at a time, so that a caller need not hold every mask."""
        given = [
            [checked_box(box, *image.size) for box in boxes],
            [checked_point(point, *image.size) for point in points],
        ]
        seen, rng = self.segmenter.look(image), random.Random(options.seed)
        describe = self.describer(seen, options)
        size = options.chunk
        for chunk in (kind[start : start + size] for kind in given for start in range(0, len(kind), size)):
            used = self._stand_ins(seen, chunk, options.prompt, rng) if len(chunk[0]) == 4 else chunk
            masks, scores = self.segmenter.segment(seen, used)
            for own, prompt, texts, own_masks, own_scores in zip(
                chunk, used, describe(used, masks), masks, scores, strict=True
            ):
                box, point = own if len(own) == 4 else None, prompt if len(prompt) == 2 else None
                yield RegionCaption(box, point, texts, own_masks, own_scores.tolist())

    @abstractmethod
    def describer(self, seen: Seen, options: Options) -> Describe: ...

    def _stand_ins(self, seen: Seen, boxes: list[Prompt], kind: str, rng: random.Random) -> list[Prompt]:
        match kind:
            case BoxPrompt.center_point_in_box:
                return [center_point(box) for box in boxes]
            case BoxPrompt.random_point_in_box:
                return [random_point_in_box(box, rng) for box in boxes]
            case BoxPrompt.random_point_in_mask:
                found = zip(boxes, *self.segmenter.segment(seen, boxes), strict=True)
                return [random_point_in_mask(box, masks[scores.argmax()], rng) for box, masks, scores in found]
        return boxes
