"""Files with `images` and `annotations`: instances, GRiT's descriptions, MDETR's grounding, and captions."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.fields import as_id, as_list, as_text, show
from megatron_patch.data.sources.joins import Outline, Table, first_has, keyed
from megatron_patch.data.sources.json_files import rows_under
from megatron_patch.data.sources.row import Row, RowError, Source
from megatron_patch.errors import UserError
from megatron_patch.region_data import visual_genome
from megatron_patch.region_data.common import (
    Entry,
    image_fields,
    region_fields,
    size_of,
    unread_fields,
    usual_folders,
)
from megatron_patch.region_data.dialect import WHOLE_IMAGE, names_of

#: From an image and its annotations to the row's `regions`, and the fields that describe them.
Describe = Callable[[Entry, list[Entry]], Entry]

_GROUNDING_FOLDERS = ("flickr30k-images", "flickr30k_images", "train2014")
_OBJECTS365_PREFIX = "images/v[12]/"  # its archives unpack to patch0/ and so on


_ABSENT = 8  #: names drawn for each image
_PART = re.compile(r"([^:\s]+):([^:\s]+)")  # PACO's "mug:handle"


class Categories:
    def __init__(self, path: Path) -> None:
        self._by_id: dict[str, tuple[str, str | None]] = {}
        self._federated = False  # as in LVIS, where a category without a box may still be in the image
        for row in rows_under(path, "categories"):
            try:
                key, entry = keyed(row, "id")
                if key in self._by_id:
                    raise RowError("ambiguous row", f"two categories have the id {key}. Give each its own.")
                name = as_text(entry.get("name"), "a category's name")
            except RowError as error:
                raise UserError(f"{path}, line {row.line}: {error}") from None
            part = _PART.fullmatch(name)
            if part or "synset" in entry:
                self._federated = True
                name = name.replace("_", " ")
            whole, _, piece = name.partition(":") if part else (name, "", "")
            self._by_id[key] = whole, piece or None
        self._ids = list(self._by_id)

    def fields(self, annotation: Entry) -> Entry:
        category, part = self._find(annotation.get("category_id"))
        return {"category": category, "part": part}

    def absent(self, image: Entry, annotations: Sequence[Entry]) -> list[str]:
        present = {self._find(annotation.get("category_id")) for annotation in annotations}
        if self._federated or "neg_category_ids" in image:
            candidates, wanted = as_list(image.get("neg_category_ids")), None
        else:
            chance = random.Random(f"absent/{as_id(image['id'])}")
            candidates, wanted = chance.sample(self._ids, min(_ABSENT + len(present), len(self._ids))), _ABSENT
        others = (found for found in map(self._find, candidates) if found not in present)
        return [name for found in others for name in names_of(*found)[:1]][:wanted]

    def _find(self, key: Any) -> tuple[str, str | None]:
        found = self._by_id.get(as_id(key) or "")
        if found is None:
            raise RowError("unknown category", f"`categories` has no entry with the id {show(key)}. Add it.")
        return found


def coco_style_source(path: Path, found: Outline, as_regions: bool) -> Source | None:
    """None for a file that holds no regions."""
    folders = usual_folders(path)
    has = partial(first_has, found, "annotations")
    describe: Describe
    if has("bbox", "tokens_positive") and first_has(found, "images", "caption"):
        describe, folders = _grounding, (*_GROUNDING_FOLDERS, *folders)
    elif has("bbox", "caption"):
        describe, folders = _descriptions, (*visual_genome.FOLDERS, *folders)
    elif has("bbox", "category_id"):
        describe = partial(_instances, cache(partial(Categories, path)))
    elif has("caption") and as_regions:
        describe = _captions
    else:
        return None
    left_out: Counter[str] = Counter()
    rows = _rows(path, describe, left_out)
    return Source(path, rows, subfolders=folders, optional_prefix=_OBJECTS365_PREFIX, left_out=left_out)


def _rows(path: Path, describe: Describe, left_out: Counter[str]) -> Iterator[Row]:
    Table.under(path, "images", "id").close()  # which refuses an id that is missing or given twice
    with closing(Table.under(path, "annotations", "image_id", unique=False)) as by_image:
        total = sum(1 for _ in rows_under(path, "images"))
        for number, row in enumerate(rows_under(path, "images"), 1):
            image_id = None
            try:
                image_id, image = keyed(row, "id")
                if not (annotations := by_image.take_all(image_id)):
                    left_out["images left out (no annotations)"] += 1
                    continue
                fields = {"id": image_id, **image_fields(image), **describe(image, annotations)}
                yield Row(fields | unread_fields(annotations), size_of(annotations), number / total, row.line)
            except RowError as error:
                yield Row(error, 0, number / total, row.line, image_id)
        for image_id in by_image.unused():
            orphan = RowError("missing media", f"`images` has no entry for the image_id {image_id}. Add it.")
            yield Row(orphan, 0, 1.0, id=image_id)


def _instances(categories: Callable[[], Categories], image: Entry, annotations: list[Entry]) -> Entry:
    regions = [region_fields(each) | categories().fields(each) for each in annotations]
    absent = categories().absent(image, annotations)
    return {"regions": regions, "task": "recognition", "phrasing": "instances", "absent": absent}


def _descriptions(_: Entry, annotations: list[Entry]) -> Entry:
    return {"regions": [region_fields(each) | {"phrase": each.get("caption")} for each in annotations]}


def _captions(_: Entry, annotations: list[Entry]) -> Entry:
    regions = [{"id": each.get("id"), "box": list(WHOLE_IMAGE), "phrase": each.get("caption")} for each in annotations]
    return {"regions": regions, "bbox_type": "norm1"}


def _grounding(image: Entry, annotations: list[Entry]) -> Entry:
    sentence = as_text(image.get("caption"), "the image's caption")
    regions = [
        region_fields(each, whole_pixels=False) | {"phrases": _spanned(sentence, each.get("tokens_positive"))}
        for each in annotations
    ]
    return {"regions": regions, "phrasing": "grounding"}


def _spanned(sentence: str, spans: Any) -> list[str]:
    """Spans with only spaces between them are the words of one phrase."""

    def is_span(span: Any) -> bool:
        is_pair = isinstance(span, list) and len(span) == 2 and all(type(end) is int for end in span)
        return is_pair and 0 <= span[0] <= min(span[1], len(sentence))

    if not all(map(is_span, as_list(spans))):
        raise RowError("bad span", f"tokens_positive is {show(spans)}. Give [start, end] pairs within the caption.")
    joined: list[list[int]] = []
    for start, end in sorted(as_list(spans)):
        if joined and not sentence[joined[-1][1] : start].strip():
            joined[-1][1] = max(joined[-1][1], end)
        else:
            joined.append([start, end])
    return list(dict.fromkeys(sentence[start:end].strip() for start, end in joined))
