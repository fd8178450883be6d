"""What the trained captioner and the baseline share: prompts, chunks and SAM's masks."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from megatron_patch.inference.pictures import read_picture
from megatron_patch.regions.captioning import prompts
from megatron_patch.regions.captioning.options import BoxPrompt, Options
from megatron_patch.regions.captioning.segmenter import Prompt, Seen, Segmenter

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
            [prompts.checked_box(box, *image.size) for box in boxes],
            [prompts.checked_point(point, *image.size) for point in points],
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
                return [prompts.center_point(box) for box in boxes]
            case BoxPrompt.random_point_in_box:
                return [prompts.random_point_in_box(box, rng) for box in boxes]
            case BoxPrompt.random_point_in_mask:
                found = zip(boxes, *self.segmenter.segment(seen, boxes), strict=True)
                return [prompts.random_point_in_mask(box, masks[scores.argmax()], rng) for box, masks, scores in found]
        return boxes
