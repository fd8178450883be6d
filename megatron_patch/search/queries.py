"""What to ask about an annotated image, which part of it to show, and the boxes and mask that answer it."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Corners, ImageEntry, Record
from megatron_patch.data.skips import Skip
from megatron_patch.models.common.attention import to_device
from megatron_patch.region_data.masks import Mask, decode_mask
from megatron_patch.region_data.records import Region, regions_of
from megatron_patch.search.keys import LocatorConfig

type Window = tuple[int, int, int, int]  #: left, top, right, bottom

#: A box that a crop cuts is still a target if more than this share is left, since it then counts as found.
VISIBLE_SHARE = 0.5
WINDOW_STEPS = 8  #: a crop starts at a multiple of its own size over this


@dataclass(frozen=True)
class Query:
    name: str
    image: ImageEntry
    window: Window
    boxes: tuple[Corners, ...] | None  #: as shares of the window; empty if there is none, None if that is not known
    masks: tuple[Mask, ...] | None  #: the same; their union is the target
    boxes_left_out: int = 0


@dataclass(frozen=True)
class _Subject:
    names: tuple[str, ...]  #: ways of saying the same
    regions: tuple[Region, ...]


def training_queries(record: Record, config: LocatorConfig, rng: random.Random) -> list[Query]:
    """A crop can change what "the left one" means, and only a full list of instances shows that there is none. So
    only categories are asked about in crops, or where they are absent."""
    subjects = _subjects(record, config)
    absent = [name for name in regions_of(record).absent if not _skipped(name, config)]
    queries = []
    for subject in rng.sample(subjects, min(len(subjects), config.names_per_image)):
        window = _whole(record.images[0])
        if regions_of(record).phrasing == "instances":
            zoom, shown = rng.choice(config.zooms), subject
            if rng.random() < config.absent:
                # Other objects teach more than bare ground does.
                others = [other for other in subjects if other is not subject] if zoom > 1 else []
                if others:
                    shown = rng.choice(others)
                elif absent:
                    subject = _Subject((rng.choice(absent),), ())
            window = _window_on(rng.choice(shown.regions).box, record.images[0], zoom, rng)
        queries.append(_query(record, rng.choice(subject.names), window, config, rng))
    return queries


def validation_queries(record: Record, config: LocatorConfig, rng: random.Random) -> list[Query]:
    """Every name once, on the whole image. No box is left out, or finding that one would count as a miss."""
    names = dict.fromkeys(name for subject in _subjects(record, config) for name in subject.names)
    unlimited = replace(config, max_boxes=len(regions_of(record).regions))
    return [_query(record, name, _whole(record.images[0]), unlimited, rng) for name in names]


def _subjects(record: Record, config: LocatorConfig) -> list[_Subject]:
    groups: dict[tuple[str, ...], list[Region]] = defaultdict(list)
    for region in regions_of(record).regions:
        if regions_of(record).phrasing != "instances":
            for phrase in dict.fromkeys(phrase.lower() for phrase in region.phrases):
                groups[(phrase,)].append(region)
        elif not _skipped(region.phrases[0], config):
            groups[tuple(phrase.lower() for phrase in region.phrases)].append(region)
    if not groups:
        raise Skip("no_names", "locator.skip_names covers all of its categories")
    return [_Subject(names, tuple(regions)) for names, regions in groups.items()]


def _skipped(name: str, config: LocatorConfig) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in config.skip_names)


def _whole(image: ImageEntry) -> Window:
    return 0, 0, image.width, image.height


def _window_on(box: Corners, image: ImageEntry, zoom: float, rng: random.Random) -> Window:
    """`1 / zoom` of the image each way, and holding the box's centre. The search's own patches are among these."""
    spans = []
    for extent, centre in ((image.width, (box[0] + box[2]) / 2), (image.height, (box[1] + box[3]) / 2)):
        size, pixel = max(1, round(extent / zoom)), min(int(centre), extent - 1)
        starts = {*range(0, extent - size, max(1, size // WINDOW_STEPS)), extent - size}
        start = rng.choice(sorted(start for start in starts if start <= pixel < start + size))
        spans.append((start, start + size))
    (left, right), (top, bottom) = spans
    return left, top, right, bottom


def _query(record: Record, name: str, window: Window, config: LocatorConfig, rng: random.Random) -> Query:
    regions = [region for region in regions_of(record).regions if name.lower() in map(str.lower, region.phrases)]
    left, top, right, bottom = window
    width, height = right - left, bottom - top
    boxes, shown = [], []
    for region in regions:
        x0, y0, x1, y1 = region.box
        cut = max(x0, left), max(y0, top), min(x1, right), min(y1, bottom)
        share = max(cut[2] - cut[0], 0) * max(cut[3] - cut[1], 0) / ((x1 - x0) * (y1 - y0))
        if share > 0:
            shown.append(region)
        if share > VISIBLE_SHARE and not region.crowd:
            x0, y0, x1, y1 = cut
            boxes.append(((x0 - left) / width, (y0 - top) / height, (x1 - left) / width, (y1 - top) / height))
    left_out = max(len(boxes) - config.max_boxes, 0)
    if left_out:
        boxes = rng.sample(boxes, config.max_boxes)
    only_crowds = not boxes and any(region.crowd for region in shown)
    masks = tuple(region.mask for region in shown if region.mask)
    # Data without masks must not teach the heat map only where it is empty.
    masked = len(masks) == len(shown) and any(region.mask for region in regions or regions_of(record).regions)
    return Query(
        name, record.images[0], window, None if only_crowds else tuple(boxes), masks if masked else None, left_out
    )


@dataclass(frozen=True)
class PackedMask:
    size: tuple[int, int]  #: height and width
    bits: bytes
    empty: bool

    @classmethod
    def of(cls, pixels: np.ndarray) -> "PackedMask":
        return cls((pixels.shape[0], pixels.shape[1]), np.packbits(pixels).tobytes(), not pixels.any())

    def pixels(self, device: torch.device) -> Tensor:
        levels = np.unpackbits(np.frombuffer(self.bits, np.uint8), count=self.size[0] * self.size[1])
        return to_device(torch.from_numpy(levels).view(self.size), device).bool()


@dataclass(frozen=True)
class Target:
    boxes: Tensor | None  #: [boxes, 4]: centre x, centre y, width and height, as shares of the view; None if unknown
    mask: PackedMask | None


def build_target(query: Query, mask_side: int) -> Target:
    boxes = None if query.boxes is None else box_convert(torch.tensor(query.boxes).view(-1, 4), "xyxy", "cxcywh")
    if query.masks is None:
        return Target(boxes, None)
    left, top, right, bottom = query.window
    union = np.zeros((bottom - top, right - left), dtype=bool)
    polygons = tuple(polygon for mask in query.masks for polygon in mask.polygons)  # drawn at once, which is faster
    for mask in [*(mask for mask in query.masks if mask.rle), *([Mask(polygons=polygons)] if polygons else [])]:
        union |= decode_mask(mask, query.image)[top:bottom, left:right]
    if (scale := mask_side / max(union.shape)) < 1:
        height, width = (max(1, round(side * scale)) for side in union.shape)
        covered = np.asarray(Image.fromarray(union * np.uint8(255)).resize((width, height), Image.Resampling.BOX))
        union = covered > covered.max() // 2  # so that an object smaller than a pixel does not vanish
    return Target(boxes, PackedMask.of(union))


def token_grid(visual: Visual, by_columns: bool) -> Tensor:
    """[rows, columns]: which of an image's tokens shows each place. Tiles are joined, and a thumbnail is left out."""
    frames, high, wide = visual.grid
    merge = round((frames * high * wide / visual.tokens) ** 0.5)
    across, down = visual.tiles or (1, 1)
    rows, columns = high // merge, wide // merge
    tokens = torch.arange(down * across * rows * columns)
    tiles = tokens.view(down, across, columns, rows).mT if by_columns else tokens.view(down, across, rows, columns)
    return tiles.transpose(1, 2).reshape(down * rows, across * columns)
