import base64
import io
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import ExifTags, Image

MARKUP = "</pre><script>alert(1)</script><img src=x>&amp;{{ 7*7 }}<|im_end|>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.bars, self.text, self.trained, self.in_mark = set(), [], [], "", "", False
        self.shapes = []  # each is its picture, and its corners or its point in that picture's pixels
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.in_mark |= tag == "mark" and bool(attributes)
        attributes = dict(attributes)
        if tag == "img":
            self.images.append(Image.open(io.BytesIO(base64.b64decode(attributes["src"].partition("base64,")[2]))))
        if attributes.get("class") in ("box", "point"):
            picture, shares = self.images[-1], re.findall(r"(-?[\d.]+)%", attributes["style"])
            x, y, *size = (float(share) / 100 * picture.size[place % 2] for place, share in enumerate(shares))
            self.shapes.append((picture, (x, y, x + size[0], y + size[1]) if size else (x, y)))
        if "title" in attributes:
            self.bars.append(tuple(map(int, re.findall(r"\d+", attributes["title"]))))

    def handle_endtag(self, tag):
        self.in_mark &= tag != "mark"

    def handle_data(self, text):
        self.text += text
        self.trained += text * self.in_mark


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


X0, Y0, X1, Y1 = OBJECT = [90, 520, 300, 760]  # in the upright photograph of 600 x 900


def write_photograph(tmp_path):
    """A green object on blue, stored on its side."""
    upright, exif = Image.new("RGB", (600, 900), "blue"), Image.Exif()
    upright.paste("lime", OBJECT)
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.jpg", exif=exif, quality=95)
    Image.new("RGB", (60, 60), "blue").save(tmp_path / "blank.png")


def extent(chosen):
    rows, columns = chosen.nonzero()
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_on_object(picture, box):
    _, green, blue = np.moveaxis(np.asarray(picture, int), 2, 0)
    assert box == pytest.approx(extent(green > blue + 20), abs=1.5)


def region_rows(tmp_path, count, **fields):
    region = {"box": OBJECT, "phrase": "red ball", "mask": [[X0, Y0, X1, Y0, X1, Y1, X0, Y1]]}
    return write_rows(tmp_path / "rows.jsonl", [{"image": "photo.jpg", "regions": [region], **fields}] * count)
