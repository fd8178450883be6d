"""From a record to a batch: which regions, which phrases and which view of the image, and then the pixels."""

import math
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torchvision.transforms.v2.functional import InterpolationMode, resize

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.pixels import image_tensor
from megatron_patch.data.record import Corners, Record
from megatron_patch.data.skips import Skip
from megatron_patch.data.workers import result_bytes
from megatron_patch.region_data.records import Region, regions_of
from megatron_patch.regions.keys import RegionsConfig


@dataclass(frozen=True)
class View:
    """Flip, resize, then crop to the square. Sizes and the offset are (height, width)."""

    side: int
    source: tuple[int, int]
    resized: tuple[int, int]
    offset: tuple[int, int] = (0, 0)
    flipped: bool = False

    @property
    def size(self) -> tuple[int, int]:
        """What the picture covers, from the top left. The rest is padding."""
        return min(self.resized[0], self.side), min(self.resized[1], self.side)

    def point(self, x: float, y: float) -> tuple[float, float]:
        (height, width), (new_height, new_width), (top, left) = self.source, self.resized, self.offset
        return (width - x if self.flipped else x) * new_width / width - left, y * new_height / height - top

    def box(self, box: Corners) -> Corners:
        """It may reach beyond the picture."""
        (x1, top), (x2, bottom) = self.point(*box[:2]), self.point(*box[2:])
        return min(x1, x2), top, max(x1, x2), bottom

    def pixels(self, image: torch.Tensor) -> torch.Tensor:
        """The upright uint8 [3, height, width] -> [3, *size]"""
        (top, left), (height, width) = self.offset, self.size
        image = resize(image, list(self.resized), InterpolationMode.BILINEAR, antialias=True)
        return (image.flip(2) if self.flipped else image)[:, top : top + height, left : left + width]


def plain_view(source: tuple[int, int], side: int) -> View:
    """As SAM's processor does it."""
    return View(side, source, _scaled(source, side))


def jittered_view(source: tuple[int, int], side: int, scales: tuple[float, float], rng: random.Random) -> View:
    """Large-scale jitter."""
    flipped = rng.random() < 0.5
    resized = _scaled(source, rng.uniform(*scales) * side)
    along = rng.random()  # one draw for both axes
    top, left = (round(along * max(extent - side, 0)) for extent in resized)
    return View(side, source, resized, (top, left), flipped)


def clip_box(box: Corners, size: tuple[int, int]) -> Corners | None:
    """None if nothing of it is inside."""
    height, width = size
    left, top, right, bottom = max(box[0], 0.0), max(box[1], 0.0), min(box[2], width), min(box[3], height)
    return (left, top, right, bottom) if left < right and top < bottom else None


def _scaled(source: tuple[int, int], longest: float) -> tuple[int, int]:
    height, width = (max(int(extent * (longest / max(source)) + 0.5), 1) for extent in source)
    return height, width


#: A crop that holds none of the boxes is drawn again, or data with one box to an image would lose many of its samples.
JITTER_DRAWS = 8
_LONG_PHRASE = 2**16  # characters


@dataclass(frozen=True)
class ShownRegion:
    id: str
    box: Corners  #: in the pixels of SAM's input
    phrase: str
    ids: tuple[int, ...]  #: the phrase's tokens, and the end token unless it is cut
    clipped: bool
    cut: bool  #: whether `ids` hold only the start of the phrase


@dataclass(frozen=True)
class RegionSample:
    member: str
    view: View
    task: str
    regions: tuple[ShownRegion, ...]
    counts: dict[str, int]
    pixels: torch.Tensor | None = None  #: uint8 [3, *view.size], once they are added
    shrunk: bool = False
    bit_depth: int | None = None

    @property
    def length(self) -> int:
        return sum(len(region.ids) for region in self.regions)


@dataclass(frozen=True)
class RegionBatch:
    images: torch.Tensor  #: uint8 [samples, 3, side, side]
    samples: list[RegionSample]  #: without their pixels


class RegionEncoder:
    """A `RowEncoder` with one image to a row. Unless `training`: all regions in order, first phrases, no jitter."""

    def __init__(self, tokenizer: Any, side: int, config: RegionsConfig, *, training: bool) -> None:
        self.tokenizer, self.side, self.config, self.training = tokenizer, side, config, training

    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[RegionSample]:
        require_regions(record)
        config, image, regions = self.config, record.images[0], list(regions_of(record).regions)
        source, jitter = (image.height, image.width), self.training and config.jitter
        if self.training:
            rng.shuffle(regions)
        for _ in range(JITTER_DRAWS if jitter else 1):
            scales = (config.min_scale, config.max_scale)
            view = jittered_view(source, self.side, scales, rng) if jitter else plain_view(source, self.side)
            if seen := [(region, box) for region in regions if (box := clip_box(view.box(region.box), view.size))]:
                break
        else:
            raise Skip("no_regions", "none of its boxes lies in the part of the image that the model would see")
        chosen = seen[: config.per_image] if self.training else seen
        shown = tuple(self._show(region, box, view, rng) for region, box in chosen)
        counts = Counter(
            regions=len(shown),
            boxes_clipped=sum(region.clipped for region in shown),
            boxes_dropped=len(regions) - len(seen),
            captions_cut=sum(region.cut for region in shown),
        )
        task = config.task or regions_of(record).task
        return [RegionSample(image.member, view, task, shown, dict(+counts), bit_depth=image.bit_depth)]

    def add_pixels(self, piece: RegionSample, members: Mapping[str, bytes]) -> RegionSample:
        image = read_image(members, piece.member, piece.view.source, piece.bit_depth)
        return replace(piece, pixels=piece.view.pixels(image))

    def select_samples_to_pack(self, samples: list[RegionSample]) -> list[list[RegionSample]]:
        return [[sample] for sample in samples]

    def pack_selected_samples(self, samples: list[RegionSample]) -> list[RegionSample]:
        return samples

    def collate(self, samples: list[list[RegionSample]]) -> RegionBatch:
        flat = [sample for row in samples for sample in row]
        images = result_bytes(len(flat), 3, self.side, self.side).zero_()
        for square, sample in zip(images, flat, strict=True):
            assert sample.pixels is not None
            square[:, : sample.view.size[0], : sample.view.size[1]] = sample.pixels
        return RegionBatch(images, [replace(sample, pixels=None) for sample in flat])

    def _show(self, region: Region, box: Corners, view: View, rng: random.Random) -> ShownRegion:
        phrase = rng.choice(region.phrases) if self.training else region.phrases[0]
        ids, most = self._token_ids(phrase[:_LONG_PHRASE]), self.config.max_tokens or math.inf
        if len(phrase) > _LONG_PHRASE and len(ids) < 2 * most:  # or else its start alone is cut, far from its edge
            ids = self._token_ids(phrase)
        cut = len(ids) > most
        trained = ids[: self.config.max_tokens] if cut else [*ids, self.tokenizer.eos_token_id]
        clipped = not all(math.isclose(a, b, abs_tol=1e-6) for a, b in zip(box, view.box(region.box), strict=True))
        return ShownRegion(region.id, box, phrase, tuple(trained), clipped, cut)

    def _token_ids(self, phrase: str) -> list[int]:
        """With the start token, if the tokenizer adds one. A phrase that spells a special token stays text."""
        ids = self.tokenizer(phrase, split_special_tokens=True, verbose=False)["input_ids"]
        return ids[:-1] if ids[-1:] == [self.tokenizer.eos_token_id] else ids


def require_regions(record: Record) -> None:
    if record.kind != "regions":
        raise Skip("wrong_kind", f"it is a {record.kind} sample, and region captioning needs boxes with phrases")


def read_image(members: Mapping[str, bytes], name: str, size: tuple[int, int], bit_depth: int | None) -> torch.Tensor:
    """Upright uint8 [3, *size]."""
    if name not in members:
        raise MediaError("is missing from its shard", name)
    image = image_tensor(members[name], bit_depth)
    if image.shape[1:] != size:
        raise MediaError("has another size than its record says", name)
    return image
