"""Best-first search over ever smaller patches. It knows no model: it only calls `locate` and `ask`."""

import heapq
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple, Protocol

import numpy as np
from PIL import Image

from megatron_patch.data.record import Corners
from megatron_patch.search.searching.settings import Cues, SearchSettings


class Patch(NamedTuple):
    """In pixels of the whole image."""

    x: int
    y: int
    width: int
    height: int

    @property
    def corners(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.x + self.width, self.y + self.height

    def split(self) -> list["Patch"]:
        """Four, in reading order: strips of a long patch, or else quarters. The last ones take the remainder."""
        columns = 2
        if self.height >= 2 * self.width:
            columns = 1
        elif self.width >= 2 * self.height:
            columns = 4
        return [
            Patch(left, top, right - left, bottom - top)
            for top, bottom in _cuts(self.y, self.height, 4 // columns)
            for left, right in _cuts(self.x, self.width, columns)
        ]


@dataclass(frozen=True)
class Guide:
    """A patch's heat map, as a say in the priority of every patch inside it."""

    patch: Patch
    level: int
    heat: np.ndarray  #: [height, width], from 0 to 1
    mass: float

    @classmethod
    def of(cls, patch: Patch, level: int, logits: np.ndarray) -> "Guide":
        if logits.shape != (patch.height, patch.width):
            raise ValueError(f"a heat map of shape {logits.shape} does not fit {patch}")
        heat = np.nan_to_num(logits.astype(np.float32), posinf=0, neginf=0, copy=False)
        heat -= heat.min()
        heat /= heat.max() or 1
        return cls(patch, level, heat, float(heat.sum(dtype=np.float64)))

    def priority(self, inner: Patch) -> float:
        left, top = inner.x - self.patch.x, inner.y - self.patch.y
        inside = self.heat[top : top + inner.height, left : left + inner.width].sum(dtype=np.float64)
        return float(inside) / self.mass / 4**self.level if self.mass else 0.0


def _cuts(start: int, length: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise([*(start + length // count * number for number in range(count)), start + length]))


QUESTION = (
    "According to the common sense knowledge and possible visual cues, "
    "what is the most likely location of the {name} in the image?"
)

# "of" is not among them, so that "the edge of the table" stays whole.
_LINKS = (
    "(?:in front|on top|to the left|to the right|out|inside|outside|ahead) of|(?:next|close|adjacent|attached) to|"
    "about|above|across|against|along|alongside|among|around|at|atop|behind|below|beneath|beside|between|beyond|by|"
    "from|in|inside|into|near|nearby|on|onto|outside|over|through|to|toward|towards|under|underneath|upon|with|within|"
    "and|or|but|as|because|since|that|where|which|while|who"
)
_FILLERS = "is|are|be|can|could|may|might|will|would|most|likely|probably|possibly|somewhere|located|found|placed"
_BOUNDARY = re.compile(rf"(?<![\w-])(?:{_LINKS}|{_FILLERS})(?![\w-])|[,;:.!?]", re.IGNORECASE)


def context_phrase(answer: str, name: str) -> str | None:
    """What to locate, given the answer to QUESTION. None if it names no place.

    A noun phrase is any run of words between prepositions, conjunctions, helping verbs and punctuation.
    """
    text = re.split("most likely to appear", answer, flags=re.IGNORECASE)[-1].strip().removesuffix(".")
    text = re.split(rf"(?<!\w){re.escape(name)}(?!\w)", text, flags=re.IGNORECASE)[-1]
    phrases = [" ".join(run.split()) for run in _BOUNDARY.split(text) if re.search(r"\w", run)]
    if len(phrases) > 1:
        return f"region {' '.join(text.split())}"
    return phrases[0] if phrases else None


class Located(Protocol):
    @property
    def boxes(self) -> np.ndarray:
        """[n, 4]: x, y, width and height in the pixels of the picture given. There may be none."""

    @property
    def confidences(self) -> np.ndarray:
        """[n], from 0 to 1."""

    @property
    def heat(self) -> np.ndarray:
        """Logits, [height, width] of the picture given."""


type Locate = Callable[[Image.Image, str], Located]
type Ask = Callable[[Image.Image, str], str]


@dataclass(frozen=True)
class Detection:
    box: Corners  #: in the whole image
    confidence: float


@dataclass(frozen=True)
class Cue:
    kind: Literal["target", "context"]
    name: str  #: what the heat map shows
    guide: Guide
    answer: str | None = None  #: to the question where the object might be


@dataclass(frozen=True)
class Step:
    patch: Patch
    level: int  #: 1 for the whole image
    priority: float
    best: Detection | None
    cue: Cue | None = None  #: None where the search stopped, did not split, or uses no cues


@dataclass(frozen=True)
class SearchResult:
    name: str
    success: bool
    steps: list[Step]  #: every patch visited, in order
    path_length: int  #: the position among them of the patch that gave the box, from 1
    ending: Literal["confident", "exhausted", "limit"]
    others: list[Detection] = field(default_factory=list)  #: further confident boxes, if the first look sufficed

    @property
    def best(self) -> Detection | None:
        """Also after a failure. None only if `locate` never gave a box."""
        return self.steps[self.path_length - 1].best

    @property
    def box(self) -> Corners | None:
        return self.best.box if self.best else None

    @property
    def patch(self) -> Patch:
        return self.steps[self.path_length - 1].patch

    @property
    def visited(self) -> int:
        return len(self.steps)


def search(
    image: Image.Image, name: str, locate: Locate, ask: Ask, settings: SearchSettings | None = None
) -> SearchResult:
    settings = settings or SearchSettings()
    smallest, order = settings.smallest(*image.size), itertools.count()
    # The highest priority first, and among equals the patch that has waited longest.
    queue: list[tuple[float, int, Patch, int, tuple[Guide, ...]]] = [
        (-1.0, next(order), Patch(0, 0, *image.size), 1, ())
    ]
    steps: list[Step] = []
    while queue and len(steps) < settings.max_patches:
        rank, _, patch, level, guides = heapq.heappop(queue)
        crop = image.crop(patch.corners)
        located = locate(crop, name)
        found = _detections(located, patch, settings.confidence_high)
        best = found[0] if found else None
        if best and best.confidence > settings.confidence_high:
            steps.append(Step(patch, level, -rank, best))
            return SearchResult(name, True, steps, len(steps), "confident", found[1:] if level == 1 else [])
        cue = None
        if min(patch.width, patch.height) > smallest:
            if settings.cues != Cues.none:
                weak = settings.cues == Cues.both and not located.heat.max() > settings.cue_threshold_at(level)
                answer = ask(crop, QUESTION.format(name=name)) if weak else None
                place = context_phrase(answer, name) if answer else None
                guide = Guide.of(patch, level, (locate(crop, place) if place else located).heat)
                cue, guides = Cue("context" if place else "target", place or name, guide, answer), (*guides, guide)
            for child in patch.split():
                priority = sum((guide.priority(child) for guide in guides), 0.0)
                heapq.heappush(queue, (-priority, next(order), child, level + 1, guides))
        steps.append(Step(patch, level, -rank, best, cue))
    confidences = [step.best.confidence if step.best else -1.0 for step in steps]
    position = confidences.index(max(confidences))
    success = confidences[position] >= settings.confidence_low
    return SearchResult(name, success, steps, position + 1, "limit" if queue else "exhausted")


def _detections(located: Located, patch: Patch, threshold: float) -> list[Detection]:
    """The best one, and then any others above the threshold."""
    confidences = np.nan_to_num(located.confidences)
    order = np.argsort(-confidences, kind="stable")[: max(int((confidences > threshold).sum()), 1)]
    return [
        Detection((patch.x + x, patch.y + y, patch.x + x + width, patch.y + y + height), float(confidences[index]))
        for index in order
        for x, y, width, height in [located.boxes[index].tolist()]
    ]
