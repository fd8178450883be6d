"""An answer against its references."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Box, Point
from megatron_patch.inference import metrics
from megatron_patch.inference.metrics import iou
from megatron_patch.inference.questions import Question, Reference
from megatron_patch.inference.vqa import LEAST_REFERENCES, normalise, vqa_accuracy
from megatron_patch.models.grounding import Grounding

TITLES = {
    "exact_match": "Exact match",
    "normalized_match": "Normalized match",
    "vqa_accuracy": "VQA accuracy",
    "box_iou": "Box IoU",
    "box_accuracy": "Boxes above IoU 0.5",
}


def judge(answer: str, question: Question, images: Sequence[Visual], grounding: Grounding) -> dict[str, Any]:
    """The fields that follow an answer in its line: its shapes, its references, and each score that applies."""
    given = [part for part in (question.references or [()])[0] if isinstance(part, Box | Point)]
    fields: dict[str, Any] = {}
    if images and (found := grounding.read(answer, images[given[0].image if given else 0])):
        fields["shapes"] = [
            {
                "box" if len(each.coordinates) == 4 else "point": np.round(each.coordinates, 2).tolist(),
                "label": each.label,
            }
            for each in found
        ]
    if not question.references:
        return fields
    texts = [_as_text(reference, images, grounding) for reference in question.references]
    fields["references"] = texts
    fields["exact_match"] = float(answer.strip() in texts)
    fields["normalized_match"] = float(_normalised(answer) in map(_normalised, texts))
    if len(question.votes) >= LEAST_REFERENCES:
        fields["vqa_accuracy"] = vqa_accuracy(answer, question.votes)
    if images and (boxes := [part for part in given if isinstance(part, Box)] or _typed(texts[0], images, grounding)):
        written = {number: _typed(answer, images[number:], grounding) for number in {box.image for box in boxes}}
        overlaps = np.array([[iou(box.xyxy, other.xyxy) for other in written[box.image]] for box in boxes])
        matched = overlaps[linear_sum_assignment(overlaps, maximize=True)]
        count = max(overlaps.shape)  # a missing box and a surplus one both count 0
        fields |= {"box_iou": matched.sum() / count, "box_accuracy": (matched > 0.5).sum() / count}
    return fields


@dataclass
class Scores:
    """Of one dataset."""

    values: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    captions: dict[bytes, tuple[str, list[str]]] = field(default_factory=dict)  #: a first answer, and all references

    def add(self, line: dict[str, Any], captioned: bytes | None) -> None:
        """Rows that are `captioned` alike pool their references, since COCO gives each caption a row of its own."""
        for name in TITLES.keys() & line.keys():
            self.values[name].append(line[name])
        if captioned and "references" in line:
            self.captions.setdefault(captioned, (line["answer"], []))[1].extend(line["references"])

    def means(self) -> list[tuple[str, float, int]]:
        """Each score's title, its value times 100, and how many answers it covers."""
        means = [(title, 100 * fmean(own), len(own)) for name, title in TITLES.items() if (own := self.values[name])]
        scores = metrics.score(*zip(*self.captions.values(), strict=True)) if self.captions else {}
        return means + [(title, value, len(self.captions)) for title, value in scores.items()]


def _normalised(text: str) -> str:
    return normalise(text) or text.strip("(). \n").lower()  # the option "A" would be an article


def _as_text(reference: Reference, images: Sequence[Visual], grounding: Grounding) -> str:
    text = "".join(part for part in grounding.write(reference, images) if isinstance(part, str))
    return text.rpartition("</think>")[2].strip()


def _typed(text: str, images: Sequence[Visual], grounding: Grounding) -> list[Box]:
    """The boxes that a text spells out, on the first of the images."""
    shapes = (found.coordinates for found in grounding.read(text, images[0]))
    return [Box(0, (shape[0], shape[1], shape[2], shape[3])) for shape in shapes if len(shape) == 4]
