"""A draft and its measured media become a record, with coordinates in the pixels of the upright image and inside it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from PIL import Image

from megatron_patch.data.record import Box, Corners, ImageEntry, Part, Point, Record, Reference, Turn, VideoEntry
from megatron_patch.data.sources.draft import Draft, VideoRef
from megatron_patch.data.sources.row import RowError

Origin = tuple[str, str, int]  #: a record's id, source and row
Rotation = Image.Transpose | None  #: what an image's EXIF tag asks for

# Each of these exchanges x and y, and then mirrors x, y, both or neither.
_MIRRORS: dict[Rotation, tuple[bool, bool]] = {
    Image.Transpose.TRANSPOSE: (False, False),
    Image.Transpose.ROTATE_270: (True, False),
    Image.Transpose.ROTATE_90: (False, True),
    Image.Transpose.TRANSVERSE: (True, True),
}
_ROUNDING = 0.01  #: pixels by which a box may overhang without being counted as clipped
_CONTROL_TOKEN = re.compile(r"<\|(?:im_start|im_end|endoftext|vision_start|vision_end|image_pad|video_pad)\|>")
_MAX_NAMES = 1000
_NAMES_SHOWN = 30


def finish_record(
    draft: Draft,
    origin: Origin,
    images: Sequence[tuple[ImageEntry, Rotation]],
    videos: Sequence[VideoEntry],
    changes: Counter[str],
) -> Record:
    entries = tuple(entry for entry, _ in images)
    draft = fit_coordinates(draft, entries, [rotation for _, rotation in images], changes)
    return Record(
        *origin,
        kind=draft.kind,
        turns=draft.turns,
        images=entries,
        videos=tuple(map(_with_clip, videos, draft.videos)),
        answers=draft.answers,
        answer_weights=draft.answer_weights,
        payload=draft.payload,
        tools=draft.tools,
    )


def _with_clip(entry: VideoEntry, video: VideoRef) -> VideoEntry:
    if video.clip is None:
        return entry
    if entry.fps is None:
        raise RowError("bad clip", "`clip` is in seconds, and the frames have no rate. Give `fps`.")
    clipped = replace(entry, clip=video.clip)
    if not clipped.shown:
        seconds = entry.ticks / entry.fps
        raise RowError("bad clip", f"`clip` starts at {video.clip[0]:g} s of a video of {seconds:g} s. Correct it.")
    return clipped


@dataclass(frozen=True)
class Canvas:
    image: ImageEntry
    normalised: bool
    mirrors: tuple[bool, bool] | None  #: set if the row's coordinates are those of the pixels before rotation

    def __str__(self) -> str:
        return f"{self.image.width}x{self.image.height} image"

    def point(self, x: float, y: float) -> tuple[float, float]:
        if self.normalised and not -0.5 <= min(x, y) <= max(x, y) <= 1.5:
            raise RowError("bad coordinates", f"({x:g}, {y:g}) is not from 0 to 1. Correct it, or its `bbox_type`.")
        width, height = self.image.width, self.image.height
        x, y = (y, x) if self.mirrors else (x, y)
        x, y = (x * width, y * height) if self.normalised else (x, y)
        mirror_x, mirror_y = self.mirrors or (False, False)
        return width - x if mirror_x else x, height - y if mirror_y else y

    def box(self, corners: Corners, changes: Counter[str]) -> Corners:
        (left, right), (top, bottom) = map(sorted, zip(self.point(*corners[:2]), self.point(*corners[2:]), strict=True))
        shown = f"the box with the corners [{', '.join(f'{value:g}' for value in corners)}]"
        if corners[2] <= corners[0] or corners[3] <= corners[1] or min(right - left, bottom - top) < 1 - _ROUNDING:
            raise RowError("empty box", f"{shown} is under a pixel wide or high. Check its order and its `bbox_type`.")
        width, height = float(self.image.width), float(self.image.height)
        inside = (max(left, 0.0), max(top, 0.0), min(right, width), min(bottom, height))
        if min(inside[2] - inside[0], inside[3] - inside[1]) < 1 - _ROUNDING:
            raise RowError("box outside its image", f"{shown} lies outside the upright {self}. Correct it.")
        if max(-left, -top, right - width, bottom - height) > _ROUNDING:
            changes["boxes clipped to their image"] += 1
        return inside


def fit_coordinates(
    draft: Draft, images: Sequence[ImageEntry], rotations: Sequence[Rotation], changes: Counter[str]
) -> Draft:
    """Counts in `changes` what it clips, turns or leaves out."""
    if not _images_pointed_at(draft.turns) and draft.payload is None:
        return draft
    canvas_of = cache(lambda index: _canvas(draft, images[index], rotations[index], changes))
    turns = placed_turns(draft.turns, range(len(images)), canvas_of, changes)
    payload = draft.payload and draft.payload.placed(canvas_of, changes)
    return replace(draft, turns=turns, payload=payload, normalised=False)


def placed_turns(
    turns: Sequence[Turn], shown: Sequence[int], canvas_of: Callable[[int], Canvas], changes: Counter[str]
) -> tuple[Turn, ...]:
    """`shown` are the indexes for `canvas_of`, by the numbers that boxes and points give their images."""
    if (last := max(_images_pointed_at(turns), default=-1)) >= len(shown):
        raise RowError(
            "bad grounding objects",
            f"a box or point is on image {last}, and the row has {len(shown)}. Count `image_id` from 0.",
        )

    def placed(part: Part) -> Part:
        return _placed(part, canvas_of(shown[part.image]), changes) if isinstance(part, Box | Point) else part

    return tuple(replace(turn, parts=tuple(map(placed, turn.parts))) for turn in turns)


def _images_pointed_at(turns: Sequence[Turn]) -> set[int]:
    return {part.image for turn in turns for part in turn.parts if isinstance(part, Box | Point)}


def _canvas(draft: Draft, image: ImageEntry, rotation: Rotation, changes: Counter[str]) -> Canvas:
    stated = draft.stated_size or (image.width, image.height)
    if stated == (image.width, image.height):
        changes["images with an EXIF rotation, whose coordinates are taken as upright"] += rotation is not None
        return Canvas(image, draft.normalised, None)
    if stated == (image.height, image.width) and rotation in _MIRRORS:
        changes["images with an EXIF rotation, whose coordinates were turned with them"] += 1
        return Canvas(image, draft.normalised, _MIRRORS[rotation])
    raise RowError(
        "image of another size",
        f"the annotation is for {stated[0]}x{stated[1]} pixels, and the image has {image.width}x{image.height}. "
        "Give the image that was annotated, or scale the annotation.",
    )


def _placed(part: Box | Point, canvas: Canvas, changes: Counter[str]) -> Box | Point:
    if isinstance(part, Box):
        return replace(part, xyxy=canvas.box(part.xyxy, changes))
    x, y = canvas.point(*part.xy)
    if not (0 <= x <= canvas.image.width and 0 <= y <= canvas.image.height):
        raise RowError("point outside its image", f"{list(part.xy)} lies outside the upright {canvas}. Correct it.")
    return replace(part, xy=(x, y))


def all_turns(sample: Draft | Record) -> tuple[Turn, ...]:
    return sample.turns + (sample.payload.own_turns if sample.payload else ())


def typed_control_tokens(sample: Draft | Record) -> list[str]:
    turns = all_turns(sample)
    parts = [part for turn in turns for part in (*turn.parts, turn.reasoning, *(c.arguments for c in turn.calls))]
    texts = [part.text if isinstance(part, Reference) else part for part in parts if isinstance(part, str | Reference)]
    texts += [*sample.answers, *sample.tools]
    return sorted({token for text in texts for token in _CONTROL_TOKEN.findall(text)})


@dataclass
class Remarks:
    unused_fields: Counter[str] = field(default_factory=Counter)
    typed_tokens: Counter[str] = field(default_factory=Counter)

    def count(self, unused_fields: Iterable[str], typed_tokens: Iterable[str]) -> None:
        self.typed_tokens.update(typed_tokens)
        for name in unused_fields:
            if name in self.unused_fields or len(self.unused_fields) < _MAX_NAMES:
                self.unused_fields[name] += 1

    def lines(self, unit: str) -> list[str]:
        titles = {"Fields not used": self.unused_fields, "Control tokens that train as plain text": self.typed_tokens}
        lines = []
        for title, counts in titles.items():
            if names := [f"{name} ({count})" for name, count in counts.most_common(_NAMES_SHOWN)]:
                lines.append(f"{title} ({unit}): {', '.join(names)}{', ...' * (len(counts) > _NAMES_SHOWN)}")
        return lines
