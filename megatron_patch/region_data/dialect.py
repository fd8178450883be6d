"""An image with boxes and phrases. The readers of the public region datasets write their rows in this dialect too."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from megatron_patch.data.record import Corners
from megatron_patch.data.sources.draft import Draft, RowMedia
from megatron_patch.data.sources.fields import (
    FLAGS,
    Fields,
    as_coordinates,
    as_id,
    as_list,
    as_text,
    is_empty,
    show,
    take_normalised,
    take_size,
)
from megatron_patch.data.sources.literals import unpack
from megatron_patch.data.sources.row import RowError
from megatron_patch.region_data.masks import read_mask
from megatron_patch.region_data.records import Phrasing, Region, Regions, RegionTask
from megatron_patch.registry import Dialect

WHOLE_IMAGE = (0.0, 0.0, 1.0, 1.0)  #: normalised

_TASKS: dict[str, RegionTask] = {name: name for name in get_args(RegionTask)}
_PHRASINGS: dict[str, Phrasing] = {name: name for name in get_args(Phrasing)}
_SIDES = ("x", "y", "width", "height")


def read_regions(row: Fields, media: RowMedia) -> list[Draft]:
    if len(media.images) != 1 or media.videos:
        raise RowError("regions without one image", "a row of regions needs exactly one `image`. Give it that.")
    regions, sizes = [], {take_size(row)}
    for number, entry in enumerate(_entries(row), 1):
        region, size = _region(row.inner(entry, f"region {number}"), number)
        regions.append(region)
        sizes.add(size)
    stated = sorted(size for size in sizes if size)
    if len(stated) > 1:
        shown = " and ".join(f"{width}x{height}" for width, height in stated[:2])
        raise RowError("bad mask", f"the row and its masks are for {shown} pixels. Give them one size.")
    draft = Draft(
        "regions",
        (),
        media.images,
        payload=Regions(
            tuple(regions),
            task=_choice(row, _TASKS, "task", "task_type") or "caption",
            phrasing=_choice(row, _PHRASINGS, "phrasing") or "descriptions",
            absent=_texts(_take_list(row, "absent"), "an entry of `absent`"),
        ),
        normalised=take_normalised(row),
        stated_size=next(iter(stated), None),
    )
    return [draft]


REGIONS = Dialect(
    lambda names, _: "regions" in names or {"boxes", "phrases"} <= names,
    read_regions,
    hint="`regions`",
    image_fields=("regions", "boxes"),
)


def whole_image_regions(row: Fields, captions: Sequence[Draft]) -> Draft:
    """A row's captions, each as a region that covers the image."""
    texts = []
    for draft in captions:
        is_caption = draft.kind == "document" and len(draft.images) == 1 and not draft.videos
        if not is_caption:
            raise RowError("not a caption", "only regions and captions of one image can be written as regions.")
        texts.append("".join(part for part in draft.turns[0].parts if isinstance(part, str)))
    return Draft(
        "regions",
        (),
        captions[0].images,
        payload=Regions(tuple(Region(str(number), WHOLE_IMAGE, (text,)) for number, text in enumerate(texts, 1))),
        normalised=True,
    )


def _entries(row: Fields) -> list[Any]:
    entries = as_list(_take_list(row, "regions"))
    if not entries:
        boxes, phrases = as_list(_take_list(row, "boxes")), as_list(_take_list(row, "phrases"))
        if len(boxes) != len(phrases):
            raise RowError("ambiguous row", f"there are {len(boxes)} boxes and {len(phrases)} phrases. Pair them up.")
        entries = [{"box": box, "phrases": each} for box, each in zip(boxes, phrases, strict=True)]
    if not entries:
        raise RowError("no regions", "the row has no region. Add one, or remove the row.")
    return entries


def _region(entry: Fields, number: int) -> tuple[Region, tuple[int, int] | None]:
    name = as_id(entry.take_first("id", "region_id")) or str(number)
    what = f"region {name}"
    category, part = (next(iter(_texts(entry.take(key), f"the {key} of {what}")), None) for key in ("category", "part"))
    phrases = _texts(entry.take_first("phrases", "phrase", "captions", "caption", "text"), f"a phrase of {what}")
    mask, size = read_mask(entry.take("mask", "segmentation"), what)
    crowd = _choice(entry, FLAGS, "crowd", "iscrowd") or False
    region = Region(name, _corners(entry, what), phrases or names_of(category, part), mask, category, part, crowd)
    entry.take("image_id")
    entry.finish("regions.")
    return region, size


def names_of(category: str | None, part: str | None) -> tuple[str, ...]:
    if category and part:
        return f"{category} {part}", f"the {part} of the {category}"
    return (category,) if category else ()


def _corners(entry: Fields, what: str) -> Corners:
    if sum(map(entry.has, ("box", "bbox", "x"))) != 1:
        raise RowError(
            "bad coordinates",
            f"{what} needs one of `box` (two corners), `bbox` (x, y, width, height) or those four as fields.",
        )
    if entry.has("box"):
        left, top, right, bottom = as_coordinates(entry.take("box"), f"the box of {what}", (4,))
        return left, top, right, bottom
    given = entry.take("bbox") or [entry.take(side) for side in _SIDES]
    x, y, width, height = as_coordinates(given, f"the box of {what}", (4,))
    return x, y, x + width, y + height


def _texts(value: Any, what: str) -> tuple[str, ...]:
    texts = (as_text(each, what) for each in as_list(value) if not is_empty(each))
    return tuple(text for text in texts if text.strip())


def _take_list(row: Fields, name: str) -> Any:
    """A table may hold it as text."""
    return unpack(row.take(name), name)


def _choice[T](holder: Fields, choices: Mapping[str, T], *names: str) -> T | None:
    value = as_id(holder.take(*names))
    if value is not None and value.strip().lower() not in choices:
        raise RowError("unknown choice", f"`{names[0]}` is {show(value)}. Use one of {', '.join(choices)}.")
    return None if value is None else choices[value.strip().lower()]
