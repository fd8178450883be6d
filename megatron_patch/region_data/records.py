"""The records of the kind "regions": one image with at least one region, and no turns."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, cast, get_args

from megatron_patch.data.record import Corners, Payload, Record
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.fields import Fields
from megatron_patch.data.sources.finishing import Canvas
from megatron_patch.data.sources.row import RowError, Source
from megatron_patch.region_data.masks import Mask, placed_mask

RegionTask = Literal["caption", "recognition"]
#: What the phrases of a record's regions are.
#: descriptions: free text about each region. instances: the category's name, and all of its instances are listed.
#: expressions: each singles out its region. grounding: words of one sentence, and regions may share them.
Phrasing = Literal["descriptions", "instances", "expressions", "grounding"]


@dataclass(frozen=True)
class Region:
    id: str
    box: Corners  #: inside the image, and not empty
    phrases: tuple[str, ...]  #: at least one
    mask: Mask | None = None
    category: str | None = None  #: the object's name; for a part, that of the whole object
    part: str | None = None  #: such as "handle", of the category "mug"
    crowd: bool = False  #: whether it covers many instances at once


@dataclass(frozen=True)
class Regions(Payload):
    """The readers of files import this module, so its methods import them only when they are called."""

    tasks = get_args(RegionTask)

    regions: tuple[Region, ...]
    task: RegionTask = "caption"
    phrasing: Phrasing = "descriptions"
    absent: tuple[str, ...] = ()  #: names of things that are known not to be in the image

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        regions = tuple(map(_stored_region, stored["regions"]))
        return cls(regions, stored["task"], stored["phrasing"], tuple(stored.get("absent", ())))

    @property
    def count(self) -> int:
        return len(self.regions)

    def placed(self, canvas_of: Callable[[int], Canvas], changes: Counter[str]) -> Self:
        """One bad region does not cost its image the others, since the public datasets all have some."""
        canvas, kept, faults = canvas_of(0), [], []
        for region in self.regions:
            try:
                if not region.phrases:
                    raise RowError("no phrase", f"region {region.id} has no text. Give it `phrases` or a `category`.")
                box = canvas.box(region.box, changes)
            except RowError as fault:
                faults.append(fault)
                changes[f"regions left out ({fault.cause})"] += 1
            else:
                kept.append(replace(region, box=box, mask=region.mask and placed_mask(region.mask, canvas, changes)))
        if not kept:
            raise faults[0]
        return replace(self, regions=tuple(kept))

    def with_task(self, task: str) -> Self:
        return replace(self, task=cast(RegionTask, task))

    def labelled_boxes(self) -> list[tuple[Corners, str]]:
        return [(region.box, " / ".join(region.phrases)) for region in self.regions]

    @classmethod
    def converted(cls, row: Fields, drafts: Sequence[Draft]) -> Draft:
        from megatron_patch.region_data.dialect import whole_image_regions

        return whole_image_regions(row, drafts)

    @classmethod
    def joined_sources(cls, inputs: Sequence[Path]) -> list[Source]:
        from megatron_patch.region_data import refcoco, sa1b, visual_genome

        sources = [sa1b.captioned_source(inputs)]
        for path in inputs:
            if refcoco.is_references(path):
                sources.append(refcoco.references_source(path, inputs))
            elif path.name.lower().endswith((".json", ".json.gz")) and visual_genome.is_descriptions(path):
                sources.append(visual_genome.descriptions_source(path, inputs))
        return [source for source in sources if source]

    @classmethod
    def coco_source(cls, path: Path, outline: dict[str, Any], converting: bool) -> Source | None:
        from megatron_patch.region_data.coco_style import coco_style_source

        return coco_style_source(path, outline, converting)


def regions_of(record: Record) -> Regions:
    assert isinstance(record.payload, Regions)
    return record.payload


def _stored_region(stored: dict[str, Any]) -> Region:
    fields: dict[str, Any] = stored | {"box": tuple(stored["box"]), "phrases": tuple(stored["phrases"])}
    if mask := stored.get("mask"):
        fields["mask"] = Mask(mask.get("rle"), tuple(map(tuple, mask.get("polygons", ()))))
    return Region(**fields)
