"""What the readers of region datasets share."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.fields import as_coordinates

Entry = dict[str, Any]

# As in instances_val2017, lvis_v1_minival, objects365v2_train_fixann, and GRiT's plain test.
_SUBSET = re.compile(r"(?:^|_)(?:mini)?((?:train|val|test)(?:\d{4})?)(?:_fixann)?\.json")
_READ = {"id", "image_id", "bbox", "segmentation", "iscrowd", "area", "category_id", "caption", "tokens_positive"}
_REGION_BYTES = 500  #: roughly, for a row's size


def usual_folders(path: Path) -> tuple[str, ...]:
    """Of a file's images, by the subset that its name gives."""
    named = _SUBSET.search(path.name.lower())
    folders = (named[1], f"images/{named[1]}") if named else ()
    return (*folders, "images", "")


def companion(name: str, path: Path, inputs: Sequence[Path]) -> Path | None:
    """The file of that name beside `path`, or else among the inputs."""
    candidates = (path.with_name(name), *(each for each in inputs if each.name == name))
    return next(filter(Path.is_file, candidates), None)


def image_fields(image: Entry) -> Entry:
    """Of an entry of COCO's `images`, or Visual Genome's. LVIS and Visual Genome only have addresses."""
    address = str(image.get("coco_url") or image.get("url") or "")
    name = image.get("file_name") or "/".join(address.split("/")[-2:])
    return {"image": name, "width": image.get("width"), "height": image.get("height"), "split": image.get("split")}


def region_fields(annotation: Entry, whole_pixels: bool = True) -> Entry:
    """Of an entry of COCO's `annotations`. Published results on these files cut boxes to whole pixels."""
    box = as_coordinates(annotation.get("bbox"), f"the bbox of annotation {annotation.get('id')}", (4,))
    return {
        "id": annotation.get("id"),
        "bbox": list(map(math.trunc, box) if whole_pixels else box),
        "mask": annotation.get("segmentation"),
        "crowd": annotation.get("iscrowd"),
    }


def unread_fields(annotations: Iterable[Entry]) -> Entry:
    """Fields for a row that nothing will take, so that the report lists them."""
    return {f"annotations.{name}": True for annotation in annotations for name in annotation.keys() - _READ}


def size_of(regions: Sequence[Entry]) -> int:
    return _REGION_BYTES * len(regions)
