"""A question about a large image: the model names what it cannot see, and gets crops of what the search finds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from megatron_patch.data.record import Corners, Slot
from megatron_patch.inference.chat_model import ChatModel
from megatron_patch.inference.metrics import iou
from megatron_patch.search.searching.algorithm import SearchResult
from megatron_patch.search.searching.settings import FOCUS, Protocol, opening, wanted_objects

MARGIN = 1.2
MOST_CROPS = 3  #: of one name
#: A small crop is enlarged until its longer side has this many pixels: if there are at most two crops, and if more.
CROP_SIDES = (448, 168)

type Find = Callable[[str], SearchResult]


@dataclass(frozen=True)
class Reply:
    first: str | None  #: what the model said to the opening; None if the names were given
    searches: list[SearchResult]
    answer: str
    losses: list[float]  #: of each option


@dataclass(frozen=True)
class Answerer:
    model: ChatModel
    protocol: str = Protocol.told
    max_new_tokens: int = 200

    def reply(
        self, image: Image.Image, question: str, options: Sequence[str], find: Find, names: Sequence[str] = ()
    ) -> Reply:
        """With `names`, those are searched for and the model is not asked what it needs."""
        first = None if names else self._ask([image], [opening(question, self.protocol)])
        searches = [find(name) for name in dict.fromkeys(names or wanted_objects(first or "", self.protocol))]
        images, parts = focused(image, question, searches)
        if options:
            losses = self.model.losses(images, parts, options)
            return Reply(first, searches, min(options[index] for index in lowest(losses)), losses)
        if first is not None and not searches and self.protocol != Protocol.always:
            return Reply(first, searches, first, [])
        return Reply(first, searches, self._ask(images, parts), [])

    def _ask(self, images: Sequence[Image.Image], parts: Sequence[str | Slot]) -> str:
        return self.model.ask(images, *parts, max_new_tokens=self.max_new_tokens)


def lowest(losses: Sequence[float]) -> list[int]:
    """Every place that ties for the lowest loss."""
    ranked = [math.inf if math.isnan(loss) else loss for loss in losses]
    return [index for index, loss in enumerate(ranked) if loss == min(ranked)]


def focused(
    image: Image.Image, question: str, searches: Sequence[SearchResult]
) -> tuple[list[Image.Image], list[str | Slot]]:
    """The whole image and the crops, and the question with each crop's place. A failed search gives its best box."""
    found = [(search.name, box) for search in searches for box in _distinct_boxes(search)]
    images, parts, text = [image], list[str | Slot](), FOCUS
    for name, box in found:
        images.append(_crop(image, box, CROP_SIDES[len(found) > 2]))
        parts += [f"{text}{name} ", Slot("image")]
        text = f" at location [{_on_square(box, *image.size)}]; "
    return images, [*parts, f"{text.removesuffix('; ')}.\n{question}" if found else question]


def _distinct_boxes(search: SearchResult) -> list[Corners]:
    """The detector suppresses nothing, so one object may have several boxes."""
    boxes: list[Corners] = []
    for each in filter(None, (search.best, *search.others)):
        if len(boxes) < MOST_CROPS and all(iou(each.box, box) <= 0.5 for box in boxes):
            boxes.append(each.box)
    return boxes


def _crop(image: Image.Image, box: Corners, side: int) -> Image.Image:
    (left, right), (top, bottom) = _widened(*box[::2], image.width), _widened(*box[1::2], image.height)
    crop = image.crop((left, top, right, bottom))
    scale = max(side / max(crop.size), 1)
    return crop.resize((round(crop.width * scale), round(crop.height * scale)))


def _widened(start: float, end: float, limit: int) -> tuple[int, int]:
    """At least one pixel, inside the image."""
    extra = (end - start) * (MARGIN - 1) / 2
    first = min(max(round(start - extra), 0), limit - 1)
    return first, min(max(round(end + extra), first + 1), limit)


def _on_square(box: Corners, width: int, height: int) -> str:
    """From 0 to 1, on the image when it is centred on a square."""
    side = max(width, height)
    offsets = ((side - width) // 2, (side - height) // 2) * 2
    return ",".join(f"{(value + offset) / side:.3f}" for value, offset in zip(box, offsets, strict=True))
