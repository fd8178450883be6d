"""Boxes and points as the text that each family was trained on, and back from a model's answer."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Box, Part, Point, Reference, Slot, Weight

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


#: Text after which a value of the user's own JSON follows: a key, a key and an open list, or a bare open list.
_BEFORE_VALUE = re.compile(r"""(?:["']\s*:[\s\[,]*|\[\s*)\Z""")
_OPEN_STRING = re.compile(r"""(?:["']\s*[:,]|[\[{])\s*(["'])(?:(?!\1)[^\\\n]|\\.)*\Z""")
_LOOK_BACK = 400  # characters


@dataclass
class Located:
    """A reference, the shapes that follow it, or both."""

    label: str | None
    shapes: list[list[int]] = field(default_factory=list)  #: four numbers for a box, two for a point


class Grounding(ABC):
    def __init__(self, scale: int | None) -> None:
        self._scale = scale  #: the number at the picture's far edges. None counts the resized picture's pixels

    def write(self, parts: Sequence[Part], images: Sequence[Visual]) -> tuple[str | Slot | Weight, ...]:
        """Text, media and weights only, with no two texts next to each other. `images` are all those of the record."""
        items = list(self._gather(parts, images))
        objects = [item for item in items if isinstance(item, Located)]
        alone = not any(
            item.strip(", \n") if isinstance(item, str) else not isinstance(item, Located) for item in items
        )
        if objects and alone and (listing := self._listing(objects)):
            return (listing,)
        pieces = (self._inline(item) if isinstance(item, Located) else item for item in items)
        joined: list[str | Slot | Weight] = []
        for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str)):
            run = list(group)
            joined += ["".join(map(str, run))] if is_text else run
        return tuple(joined)

    def read(self, text: str, image: Visual) -> list[Found]:
        """Every box and point in a model's answer, in pixels of the upright source."""
        across, down = self._extent(image)
        found = []
        for numbers, label in find_shapes(text):
            corners = (image.from_unit(x / across, y / down) for x, y in zip(numbers[::2], numbers[1::2], strict=True))
            found.append(Found(tuple(value for corner in corners for value in corner), label))
        return found

    @abstractmethod
    def _inline(self, located: Located) -> str:
        """One object, in the middle of a sentence."""

    def _listing(self, objects: list[Located]) -> str | None:
        """A whole turn of nothing but objects, if the family has a form for that."""
        return None

    def _gather(self, parts: Sequence[Part], images: Sequence[Visual]) -> Iterator[str | Slot | Weight | Located]:
        """Whatever stands in the user's own JSON becomes bare text at once. The rest is grouped by object."""
        written = ""  # the text before this part, without the values written into it
        current: Located | None = None
        for part in parts:
            if isinstance(part, Box | Point):
                numbers = self._numbers(part, images[part.image])
                if current is None and _BEFORE_VALUE.search(written):
                    yield json.dumps(numbers)
                    continue
                current = current or Located(None)
                current.shapes.append(numbers)
                continue
            if current is not None:
                yield current
                current, written = None, ""
            if not isinstance(part, Reference):
                written = (written + part)[-_LOOK_BACK:] if isinstance(part, str) else ""
                yield part
            elif _OPEN_STRING.search(written):
                yield json.dumps(part.text, ensure_ascii=False)[1:-1]
            else:
                current = Located(part.text)
        if current is not None:
            yield current

    def _numbers(self, shape: Box | Point, image: Visual) -> list[int]:
        values = shape.xyxy if isinstance(shape, Box) else shape.xy
        corners = (image.to_unit(x, y) for x, y in zip(values[::2], values[1::2], strict=True))
        return [
            round(unit * most) for corner in corners for unit, most in zip(corner, self._extent(image), strict=True)
        ]

    def _extent(self, image: Visual) -> tuple[int, int]:
        return image.size[::-1] if self._scale is None else (self._scale, self._scale)


class BoxTokens(Grounding):
    """Qwen2-VL's."""

    def _inline(self, located: Located) -> str:
        text = "" if located.label is None else f"<|object_ref_start|>{located.label}<|object_ref_end|>"
        for numbers in located.shapes:
            corners = ",".join(f"({x},{y})" for x, y in zip(numbers[::2], numbers[1::2], strict=True))
            text += f"<|box_start|>{corners}<|box_end|>"
        return text


class BoxTags(Grounding):
    """InternVL's."""

    def _inline(self, located: Located) -> str:
        text = "" if located.label is None else f"<ref>{located.label}</ref>"
        return f"{text}<box>{json.dumps(located.shapes)}</box>" if located.shapes else text


class BoxJson(Grounding):
    """Qwen2.5-VL's and Qwen3-VL's."""

    def _inline(self, located: Located) -> str:
        entries = self._entries(located)
        if len(entries) > 1:
            return f"[{', '.join(entries)}]"
        return entries[0] if entries else located.label or ""

    def _listing(self, objects: list[Located]) -> str | None:
        if not all(located.shapes for located in objects):
            return None
        lines = ",\n".join(f"\t{entry}" for located in objects for entry in self._entries(located))
        return f"```json\n[\n{lines}\n]\n```"

    def _entries(self, located: Located) -> list[str]:
        label = {} if located.label is None else {"label": located.label}
        return [
            json.dumps({"bbox_2d" if len(numbers) == 4 else "point_2d": numbers, **label}, ensure_ascii=False)
            for numbers in located.shapes
        ]
