"""An answer against its references. Importing this is quick, so that a wrong --metric is refused at once."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_patch.data.record import Box, Point
from megatron_patch.errors import UserError, did_you_mean
from megatron_patch.inference.calls import ToolCall, with_calls
from megatron_patch.inference.metrics import Corpus, iou, ratio
from megatron_patch.registry import INSTALL_IT, METRICS, resolved

if TYPE_CHECKING:
    from megatron_patch.data.media.visual import Visual
    from megatron_patch.inference.questions import Question, Reference
    from megatron_patch.models.grounding import Grounding

#: Given wherever they apply, chosen or not.
USUAL = ("exact_match", "normalized_match", "vqa_accuracy", "box_iou", "box_accuracy", "call_match")
USUAL_FOR_CAPTIONS = ("cider_d", "bleu_1", "bleu_2", "bleu_3", "bleu_4", "rouge_l")

type Line = dict[str, Any]  #: about one row


@dataclass(frozen=True)
class Answered:
    """What a metric is given."""

    answer: str  #: without its reasoning. Here and in the references, any tool calls follow the text in one spelling
    references: Sequence[str]  #: at least one
    question: str = ""  #: the text of the last question
    votes: Sequence[str] = ()  #: each reference once for every person who gave it
    overlaps: Sequence[float] = ()  #: the IoU of each pair of boxes; 0 for a missing box and for a surplus one
    calls: Sequence[ToolCall] = ()
    reference_calls: Sequence[ToolCall] | None = None  #: None for a row without tools


def choose_metrics(names: Iterable[str]) -> tuple[str, ...]:
    """The registered names, each once. Case, hyphens and underscores do not matter, and commas separate names."""
    known = {_bare(spelling): name for name, entry in METRICS.items() for spelling in (entry.title, name)}
    chosen = []
    for written in (
        part.strip() for name in ([names] if isinstance(names, str) else names) for part in name.split(",")
    ):
        if (name := written if written in METRICS else known.get(_bare(written))) is None:
            raise UserError(
                f"There is no metric {written!r}.{did_you_mean(written, METRICS)} "
                f"Choose from {', '.join(METRICS)}. {INSTALL_IT}"
            )
        chosen.append(name)
    return tuple(dict.fromkeys(chosen))


def corpus_of(name: str) -> Corpus | None:
    """None for a metric that scores each answer by itself."""
    function = resolved(METRICS[name].function)
    return function if isinstance(function, Corpus) else None


def judge(
    answer: str,
    asked: str,
    question: "Question",
    images: Sequence["Visual"],
    grounding: "Grounding",
    metrics: Sequence[str] = (),
    calls: Sequence[ToolCall] = (),
) -> dict[str, Any]:
    """The fields that follow an answer in its line: its shapes, its references, and each score that applies."""
    answer = with_calls(answer, calls)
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
    texts = [with_calls(_as_text(reference, images, grounding), question.calls) for reference in question.references]
    overlaps: list[float] = []
    if images and (boxes := [part for part in given if isinstance(part, Box)] or _typed(texts[0], images, grounding)):
        overlaps = _overlaps(boxes, answer, images, grounding)
    expected = None if question.tools is None else question.calls
    row = Answered(answer, tuple(texts), asked, question.votes, overlaps, calls, expected)
    scores = {name: _score(name, row) for name in dict.fromkeys((*USUAL, *metrics))}
    return fields | {"references": texts} | {name: value for name, value in scores.items() if value is not None}


def box_iou(row: Answered) -> float | None:
    return fmean(row.overlaps) if row.overlaps else None


def box_accuracy(row: Answered) -> float | None:
    return fmean(overlap > 0.5 for overlap in row.overlaps) if row.overlaps else None


def call_match(row: Answered) -> float | None:
    """The same calls in the same order, or none where the reference makes none."""
    return None if row.reference_calls is None else float(list(row.calls) == list(row.reference_calls))


def is_scored(name: str, line: Line) -> bool:
    return line.get("references" if corpus_of(name) else name) is not None


def draws_of(lines: Sequence[Line]) -> list[list[int]]:
    """Their positions. Those that are `captioned` alike go together, since COCO gives each caption a row of its own."""
    draws = defaultdict(list)
    for number, line in enumerate(lines):
        draws[line.get("dataset"), line.get("captioned") or number].append(number)
    return list(draws.values())


def counts_of(name: str, draws: Sequence[Sequence[Line]]) -> np.ndarray:
    """[draws, counts], whose sums give the score. For a caption score, the lines of a draw pool their references."""
    if corpus := corpus_of(name):
        references = [[text for line in draw for text in line["references"]] for draw in draws]
        return np.array(corpus.counts([draw[0]["answer"] for draw in draws], references), float)
    return np.array([[sum(line[name] for line in draw), len(draw)] for draw in draws], float)


def sums_to_score(name: str) -> Callable[[Sequence[float]], float]:
    return corpus.of_sums if (corpus := corpus_of(name)) else ratio


def means(lines: Sequence[Line], metrics: Sequence[str] = ()) -> list[tuple[str, float, int]]:
    """Of one dataset: each score's title, its value times 100, and how many answers it covers.

    Caption scores cover rows that are not captions only if one of them is among the `metrics`.
    """
    captions = [line for line in lines if line.get("captioned") and "references" in line]
    found = []
    for name, entry in METRICS.items():
        if name not in (*USUAL, *metrics, *(USUAL_FOR_CAPTIONS if captions else ())):
            continue
        offered = captions if corpus_of(name) and not any(map(corpus_of, metrics)) else lines
        if own := [line for line in offered if is_scored(name, line)]:
            counts = counts_of(name, [[own[number] for number in draw] for draw in draws_of(own)])
            value = sums_to_score(name)(counts.sum(0).tolist())
            found.append((entry.title, 100 * value, len(counts) if corpus_of(name) else len(own)))
    return found


def coverage(title: str, scored: int, rows: int) -> list[str]:
    """A note, unless a score covers all rows."""
    share = f"only {scored:,} of the {rows:,}" if scored else "none of the"
    return [f"{title} applies to {share} rows."] if scored < rows or not scored else []


def _bare(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def _score(name: str, row: Answered) -> float | None:
    function = resolved(METRICS[name].function)
    if isinstance(function, Corpus) or (value := function(row)) is None:
        return None
    if not (hasattr(value, "__float__") and math.isfinite(value)):
        raise UserError(
            f"The metric {name} gave {value!r} for the answer {row.answer[:80]!r}. It must give a number or None."
        )
    return float(value)


def _overlaps(boxes: Sequence[Box], answer: str, images: Sequence["Visual"], grounding: "Grounding") -> list[float]:
    from scipy.optimize import linear_sum_assignment

    written = {number: _typed(answer, images[number:], grounding) for number in {box.image for box in boxes}}
    overlaps = np.array([[iou(box.xyxy, other.xyxy) for other in written[box.image]] for box in boxes])
    matched = overlaps[linear_sum_assignment(overlaps, maximize=True)].tolist()
    return matched + [0.0] * (max(overlaps.shape) - len(matched))


def _as_text(reference: "Reference", images: Sequence["Visual"], grounding: "Grounding") -> str:
    text = "".join(part for part in grounding.write(reference, images) if isinstance(part, str))
    return text.rpartition("</think>")[2].strip()


def _typed(text: str, images: Sequence["Visual"], grounding: "Grounding") -> list[Box]:
    """The boxes that a text spells out, on the first of the images."""
    shapes = (found.coordinates for found in grounding.read(text, images[0]))
    return [Box(0, (shape[0], shape[1], shape[2], shape[3])) for shape in shapes if len(shape) == 4]
