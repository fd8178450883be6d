"""A locator whose answers follow from where it looks, and questions in V*Bench's layout."""

import json
from types import SimpleNamespace

import numpy as np
from PIL import Image

CUP = (850, 650, 20, 10)


def write_case(folder, stem, image, **fields):
    folder.mkdir(parents=True, exist_ok=True)
    image.save(folder / f"{stem}.png", compress_level=1)
    case = {"question": "Which cup?", "options": ["red", "blue"], "target_object": ["cup"], "bbox": [CUP]}
    (folder / f"{stem}.json").write_text(json.dumps(case | fields))


def ruled_image(width, height):
    """Each pixel spells its own place, so a crop tells where it came from."""
    y, x = np.indices((height, width), dtype=np.uint16)
    return Image.fromarray(np.dstack([x & 255, y & 255, (x >> 8) + (y >> 8 << 4)]).astype(np.uint8))


class Scripted:
    """`things` maps a name to its x, y, width and height, and to the height of its heat."""

    def __init__(self, things, sees_up_to=500, answer=""):
        self.things, self.sees_up_to, self.answer = things, sees_up_to, answer
        self.located, self.asked = [], []

    def locate(self, crop, name):
        red, green, blue = crop.getpixel((0, 0))
        left, top = red + (blue % 16 << 8), green + (blue >> 4 << 8)
        self.located.append(name)
        heat, box, confidence = np.zeros(crop.size[::-1], np.float32), [0, 0, 1, 1], 0.1
        if name in self.things:
            (x, y, width, height), peak = self.things[name]
            x, y = x - left, y - top
            if 0 <= x < crop.width and 0 <= y < crop.height:
                heat[y : y + height, x : x + width] = peak
                if crop.width <= self.sees_up_to:
                    box, confidence = [x, y, width, height], 0.9
        return SimpleNamespace(boxes=np.array([box], float), confidences=np.array([confidence]), heat=heat)

    def ask(self, crop, question):
        self.asked.append(question)
        return self.answer
