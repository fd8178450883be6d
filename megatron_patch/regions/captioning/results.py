"""What `caption` writes: JSON with the masks and texts, and pictures of them."""

import itertools
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from megatron_patch.region_data.masks import encode_mask
from megatron_patch.regions.captioning.regions import RegionCaption

LONGEST_NAME = 56  #: characters of up to 4 bytes each, in a file name of at most 255


@dataclass(frozen=True)
class Output:
    folder: Path
    masks: bool = True
    pictures: int = 16  #: the images of each dataset that are drawn


@dataclass
class Results:
    """Entries go to the file as they come, since a test set's masks would not fit in memory."""

    output: Output
    name: str
    split: str | None
    file: TextIO
    images: int = 0
    texts: list[str] = field(default_factory=list)

    def add_image(
        self,
        image: Image.Image,
        image_id: str,
        regions: Iterator[RegionCaption],
        labels: Sequence[tuple[str, Sequence[str]]],
    ) -> None:
        """`labels` has each region's id and references."""
        self.images += 1
        drawn = []
        for region, (region_id, references) in zip(regions, labels, strict=True):
            entry = self._entry(region, image_id, region_id, references)
            self.file.write(("," if self.texts else "") + "\n" + json.dumps(entry, ensure_ascii=False))
            self.texts.append(region.text)
            if self.images <= self.output.pictures:
                drawn.append(region)
        if drawn:
            number = f"-{self.images}" if self.split else ""
            draw_regions(image, drawn).save(self.output.folder / f"{self.name}{number}.png")

    def _entry(self, region: RegionCaption, image_id: str, region_id: str, references: Sequence[str]) -> dict[str, Any]:
        metadata = {"metadata_input_boxes": region.box, "metadata_image_id": image_id, "metadata_region_id": region_id}
        entry: dict[str, Any] = {
            "_id": len(self.texts),
            "split": self.split,
            "references": list(references),
            "candidates": region.candidates,
            "caption": region.text,
            "metadata": metadata | ({"metadata_input_points": region.point} if region.point else {}),
            "logits": {"iou_scores": region.iou_scores},
        }
        if self.output.masks:
            entry["masks"] = [{"size": mask.shape, "counts": encode_mask(mask).rle} for mask in region.masks]
        return entry


@contextmanager
def open_results(output: Output, name: str, split: str | None) -> Iterator[Results]:
    stem = re.sub(r"[^\w.-]+", "_", "-".join(filter(None, (name[:LONGEST_NAME], split))))
    while (path := output.folder / f"infer-{stem}.json").exists():  # two datasets whose names differ only in symbols
        stem += "_"
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:  # an image's name may not be UTF-8
        file.write("[")
        yield Results(output, stem, split, file)
        file.write("\n]\n")


COLOURS = [(230, 25, 75), (0, 130, 200), (40, 150, 60), (245, 130, 48), (145, 30, 180), (0, 140, 140), (200, 40, 190)]
LONGEST_SIDE, FONT_SIZE, LINE, MARGIN = 768, 16, 22, 8
MASK_OPACITY = 40  #: of 255: faint, since a text may name the colours under it


def draw_regions(image: Image.Image, regions: Sequence[RegionCaption]) -> Image.Image:
    scale = LONGEST_SIDE / max(image.size)
    size = (max(round(image.width * scale), 1), max(round(image.height * scale), 1))
    coloured = list(zip(regions, itertools.cycle(COLOURS), strict=False))
    legend = [
        (line, colour)
        for number, (region, colour) in enumerate(coloured, 1)
        for line in textwrap.wrap(f"{number}. {region.text}", 80, subsequent_indent="    ")
    ]
    picture = Image.new("RGB", (LONGEST_SIDE, size[1] + LINE * len(legend) + 2 * MARGIN), "white")
    picture.paste(image.resize(size))
    for region, colour in coloured:
        mask = Image.fromarray(region.mask * np.uint8(255)).resize(size, Image.Resampling.NEAREST)
        outline = ImageChops.difference(mask, mask.filter(ImageFilter.MinFilter(5)))
        picture.paste(colour, (0, 0), ImageChops.lighter(outline, mask.point([0] + [MASK_OPACITY] * 255)))
    canvas, font = ImageDraw.Draw(picture), ImageFont.load_default(FONT_SIZE)
    for number, (region, colour) in enumerate(coloured, 1):
        if region.point:
            x, y = (value * scale for value in region.point)
            canvas.ellipse((x - 5, y - 5, x + 5, y + 5), fill=colour, outline="white", width=2)
            x, y = x + 6, y + 6
        if region.box:
            x, y, right, bottom = (value * scale for value in region.box)
            canvas.rectangle((x, y, right, bottom), outline=colour)
        canvas.text((x + 4, y + 2), str(number), "white", font, stroke_width=3, stroke_fill=colour)
    for row, (line, colour) in enumerate(legend):
        canvas.text((MARGIN, size[1] + MARGIN + row * LINE), line, colour, font)
    return picture
