"""Visual Genome's region_descriptions.json, with image_data.json and DenseCap's splits if they are there."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from megatron_patch.data.sources.fields import as_id
from megatron_patch.data.sources.joins import Table, first_has, keyed
from megatron_patch.data.sources.json_files import layout, outline, rows_under, streamed_rows
from megatron_patch.data.sources.row import Row, RowError, Source
from megatron_patch.errors import UserError
from megatron_patch.region_data.common import companion, image_fields

FOLDERS = ("VG_100K", "VG_100K_2", "images/VG_100K", "images/VG_100K_2", "images2/VG_100K_2", "images")
_SPLITS = ("train", "val", "test")


def is_descriptions(path: Path) -> bool:
    """Its entries have regions, but name no image."""
    if layout(path) != "list":
        return False
    rows = streamed_rows(path)
    with closing(rows), suppress(RowError, StopIteration):
        _, entry = keyed(next(rows), "id")
        is_described = entry.get("regions") == [] or first_has(entry, "regions", "phrase", "x")
        return is_described and entry.keys() <= {"id", "image_id", "regions"}
    return False


def descriptions_source(path: Path, inputs: Sequence[Path]) -> Source:
    images, splits = (companion(name, path, inputs) for name in ("image_data.json", "densecap_splits.json"))
    left_out: Counter[str] = Counter()
    return Source(
        path,
        _rows(path, images, splits, left_out),
        subfolders=FOLDERS,
        optional_prefix="VG_100K(_2)?/",
        companions=tuple(filter(None, (images, splits))),
        left_out=left_out,
    )


def _rows(path: Path, images: Path | None, splits: Path | None, left_out: Counter[str]) -> Iterator[Row]:
    split_of = _read_splits(splits) if splits else None
    with closing(Table.of_rows(images, streamed_rows(images), "image_id") if images else Table(())) as by_id:
        for row in streamed_rows(path):
            image_id = None
            try:
                image_id, fields = keyed(row, "id")
                if split_of is not None and image_id not in split_of:
                    left_out["images left out (in no split)"] += 1
                elif not fields.get("regions"):
                    left_out["images left out (no annotations)"] += 1
                else:
                    image = image_fields(by_id.take(image_id) or {"file_name": f"{image_id}.jpg"})
                    yield row._replace(content={**image, "split": split_of and split_of[image_id], **fields})
            except RowError as error:
                yield row._replace(content=error, id=image_id)


def _read_splits(path: Path) -> dict[str | None, str]:
    found = outline(path) or {}
    if not found or not all(name in _SPLITS and isinstance(ids, list) for name, ids in found.items()):
        raise UserError(f"{path} must be one object with lists of image ids under {', '.join(_SPLITS)}. Correct it.")
    split_of: dict[str | None, str] = {}
    for split in found:
        for row in rows_under(path, split):
            image_id = as_id(json.loads(str(row.content)))
            if split_of.setdefault(image_id, split) != split:
                raise UserError(f"{path}: image {image_id} is in {split_of[image_id]} and in {split}. Keep it in one.")
    return split_of
