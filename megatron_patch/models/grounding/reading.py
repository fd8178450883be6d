"""Finds boxes and points in a model's answer. Any family's form is taken, also from JSON that was cut short."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

_NUMBER = r"-?\d{1,9}(?:\.\d+)?"
_PAIR = rf"\s*{_NUMBER}\s*,\s*{_NUMBER}\s*"
_SHAPE = rf"\({_PAIR}\)(?:\s*,\s*\({_PAIR}\))?|\[{_PAIR}(?:,{_PAIR})?\]"
_REFERENCE = r"(?:<ref>|<\|object_ref_start\|>)(?P<label>[^<]*)(?:</ref>|<\|object_ref_end\|>)"
_ITEM = re.compile(rf"{_REFERENCE}|(?P<shape>{_SHAPE})")
#: All that may stand between a reference and its shapes.
_JOINING = re.compile(r"(?:</?box>|<\|box_(?:start|end)\|>|[\s,\[\]])*")
_JSON_LABEL = re.compile(r'"label"\s*:\s*("(?:[^"\\]|\\.)*")')


@dataclass(frozen=True)
class Found:
    coordinates: tuple[float, ...]  #: left, top, right and bottom, or a point's x and y
    label: str | None


def find_shapes(text: str) -> Iterator[tuple[list[float], str | None]]:
    """The numbers as they are written, and their label. What the model thought before it answered is passed over."""
    text = text.rpartition("</think>")[2]
    label, end = None, 0
    for item in _ITEM.finditer(text):
        if item["shape"] is None:
            label = item["label"]
        else:
            label = label if _JOINING.fullmatch(text, end, item.start()) else None
            numbers = [float(number) for number in re.findall(_NUMBER, item["shape"])]
            yield numbers, _json_label(text, item.start()) if label is None else label
        end = item.end()


def _json_label(text: str, place: int) -> str | None:
    start, end = text.rfind("{", 0, place), text.find("}", place)
    if start <= text.rfind("}", 0, place):
        return None
    found = _JSON_LABEL.search(text, start, len(text) if end < 0 else end)
    try:
        return json.loads(found[1]) if found else None
    except ValueError:
        return None
