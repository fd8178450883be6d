"""An image with its regions drawn on it, and their texts below."""

import itertools
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from megatron_patch.regions.captioning.regions import RegionCaption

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
