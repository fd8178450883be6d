"""RefCOCO, RefCOCO+, RefCOCOg and RefCLEF: a pickle of referring expressions, and the instances that they name."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from megatron_patch.data.sources.fields import show
from megatron_patch.data.sources.joins import Table
from megatron_patch.data.sources.row import MAX_ROW_SIZE, MAX_ROW_VALUES, Row, RowError, Source, row_too_large, unpickle
from megatron_patch.errors import UserError
from megatron_patch.region_data.coco_style import Categories
from megatron_patch.region_data.common import Entry, companion, image_fields, region_fields, size_of

_MAX_BYTES = 256 * 2**20  # a pickle cannot be streamed
_MAX_VALUES = 10_000_000
_FOLDERS = ("train2014", "images/train2014", "images/mscoco/images/train2014", "saiapr_tc-12", "images/saiapr_tc-12")
_IDS = ("ref_id", "ann_id", "image_id")


def is_references(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(".p") or (name.startswith("refs") and name.endswith((".pkl", ".pickle")))


def references_source(path: Path, inputs: Sequence[Path]) -> Source:
    instances = companion("instances.json", path, inputs)
    if instances is None:
        raise UserError(f"{path} needs the instances.json that came with it. Put that beside it.")
    return Source(path, _rows(path, instances), subfolders=(*_FOLDERS, "images"), companions=(instances,))


def _rows(path: Path, instances: Path) -> Iterator[Row]:
    groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for reference in _read_references(path):
        groups[reference["split"], str(reference["image_id"])].append(reference)
    categories = Categories(instances)
    with (
        closing(Table.under(instances, "images", "id")) as images,
        closing(Table.under(instances, "annotations", "id")) as annotations,
    ):
        # Each official test set stays in one piece, so that it can be scored alone.
        for number, (label, image_id) in enumerate(sorted(groups, key=lambda group: group[0]), 1):
            is_test, references = label.startswith("test"), groups[label, image_id]
            content: Entry | RowError
            try:
                content = {
                    "id": image_id,
                    "phrasing": "expressions",
                    **image_fields(_take(images, "images", image_id)),
                    "split": "test" if is_test else label,
                    "regions": _regions(references, annotations, categories),
                }
            except RowError as error:
                content = error
            part = f"{path.resolve().parent.name} {label}" if is_test else None
            yield Row(content, size_of(references), number / len(groups), id=image_id, part=part)


def _regions(references: list[Entry], annotations: Table, categories: Categories) -> list[Entry]:
    regions, size = [], 0
    for reference in references:
        annotation = _take(annotations, "annotations", str(reference["ann_id"]))
        if str(annotation.get("image_id")) != str(reference["image_id"]):
            raise RowError("ambiguous row", f"annotation {reference['ann_id']} is of another image. Correct it.")
        phrases = [each.get("sent") if isinstance(each, dict) else None for each in reference["sentences"]]
        if not phrases or not all(isinstance(phrase, str) for phrase in phrases):
            raise RowError("missing text", f"reference {reference['ref_id']} lacks a sentence's `sent`. Add it.")
        size += sum(len(str(phrase)) + MAX_ROW_SIZE // MAX_ROW_VALUES for phrase in phrases)
        if size > MAX_ROW_SIZE:
            raise row_too_large()
        fields = region_fields(annotation) | categories.fields(annotation)
        regions.append(fields | {"id": reference["ref_id"], "phrases": phrases})
    return regions


def _take(table: Table, name: str, key: str) -> Entry:
    entry = table.take(key)
    if entry is None:
        raise RowError("missing entry", f"instances.json has no {key} under `{name}`. Give the one that goes with it.")
    return entry


def _read_references(path: Path) -> list[Entry]:
    remedy = "Give a RefCOCO file as it was published, such as refs(unc).p."
    if path.stat().st_size > _MAX_BYTES:
        raise UserError(f"{path} is a pickle of more than {_MAX_BYTES >> 20} MiB. {remedy}")
    try:
        references = unpickle(path.read_bytes(), _MAX_VALUES)
    except RowError as error:
        why = error.detail if error.cause == "refused pickle" else f"it holds more than {_MAX_VALUES:,} values"
        raise UserError(f"{path} is not read: {why}. {remedy}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"{path} is not a whole pickle ({type(error).__name__}). {remedy}") from None
    for number, reference in enumerate(references if isinstance(references, list) else [None], 1):
        if not (
            isinstance(reference, dict)
            and all(isinstance(reference.get(key), int | str) for key in _IDS)
            and isinstance(reference.get("split"), str)
            and isinstance(reference.get("sentences"), list)
        ):
            wanted = ", ".join((*_IDS, "split", "sentences"))
            raise UserError(f"{path}: entry {number} is {show(reference)}, not a reference with {wanted}. {remedy}")
    return references
