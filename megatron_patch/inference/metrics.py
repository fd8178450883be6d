"""CIDEr-D, BLEU and ROUGE-L, as the COCO caption benchmark defines them, and the overlap of boxes."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

ORDERS = (1, 2, 3, 4)
CIDER_SIGMA = 6.0
ROUGE_BETA = 1.2

type Words = Sequence[str]
type Grams = Counter[tuple[str, ...]]

_CLITIC = r"(?:n't|'(?:s|m|d|re|ve|ll))\b"
_TOKEN = re.compile(
    rf"""
    (?:[a-z]\.){{2,}}(?!\w) | (?:mrs?|ms|dr|st|jr|sr|mt|ave|blvd|rd|inc|co|corp|ltd|etc|vs)\.(?!\w) | no\.(?=\s?\d)
    | (?:can(?=not\b)|(?:gon|wan)(?=na\b)|got(?=ta\b))
    | \d*(?:[.,:]\d+)+(?:-\w+)*
    | {_CLITIC} | 'n' | '\d0s | [od]'\w{{2,}}
    | (?:(?!n't\b)\w)+(?:(?:[-/]|\.(?=[a-z]))\w+)*
    | [!?]{{2,}}
    | [^\s\w.,:;!?'"`-]
    """,
    re.VERBOSE,
)
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2026", "''\"\",,,")


def tokenize(text: str) -> list[str]:
    """Like the Penn Treebank's rules: lower case, clitics apart, hyphens and numbers whole, and no punctuation.

    Brackets stay, as they do in the benchmark.
    """
    return _TOKEN.findall(text.lower().translate(_PLAIN))


@dataclass(frozen=True)
class Corpus:
    """A score of many answers together. Each answer has a few counts, and the score is a function of their sums."""

    count: Callable[[Sequence[Words], Sequence[Sequence[Words]]], list[list[float]]]
    of_sums: Callable[[Sequence[float]], float]

    def counts(self, candidates: Sequence[str], references: Sequence[Sequence[str]]) -> list[list[float]]:
        if not candidates or len(candidates) != len(references) or not all(references):
            raise ValueError("scoring needs candidates, each with at least one reference")
        return self.count(list(map(tokenize, candidates)), [list(map(tokenize, texts)) for texts in references])

    def score(self, candidates: Sequence[str], references: Sequence[Sequence[str]]) -> float:
        return self.of_sums([sum(column) for column in zip(*self.counts(candidates, references), strict=True)])


def score(candidates: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Times 100, as they are published. Each candidate needs at least one reference."""
    return {title: 100 * corpus.score(candidates, references) for title, corpus in CAPTION_SCORES.items()}


def ratio(sums: Sequence[float]) -> float:
    return sums[0] / sums[1]


def _cider_d(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[list[float]]:
    """N-grams are weighted by their rarity among these very references, so a single candidate scores 0."""
    frequency: Grams = Counter()
    for own in references:
        frequency.update({gram for words in own for order in ORDERS for gram in _grams(words, order)})

    def weights(words: Words, order: int) -> dict[tuple[str, ...], float]:
        counts = _grams(words, order)
        return {gram: count * math.log(len(references) / (frequency[gram] or 1)) for gram, count in counts.items()}

    def similarity(candidate: Words, reference: Words, order: int) -> float:
        given, wanted = weights(candidate, order), weights(reference, order)
        shared = sum(min(given[gram], weight) * weight for gram, weight in wanted.items() if gram in given)
        penalty = math.exp(-((len(candidate) - len(reference)) ** 2) / (2 * CIDER_SIGMA**2))
        return shared and penalty * shared / (math.hypot(*given.values()) * math.hypot(*wanted.values()))

    return [
        [10 * fmean(similarity(candidate, reference, order) for reference in own for order in ORDERS), 1]
        for candidate, own in zip(candidates, references, strict=True)
    ]


def _bleu_counts(candidates: Sequence[Words], references: Sequence[Sequence[Words]], highest: int) -> list[list[float]]:
    """The length of the reference that is closest in length, then each order's matched and offered n-grams."""
    rows = []
    for candidate, own in zip(candidates, references, strict=True):
        row: list[float] = [min((abs(len(words) - len(candidate)), len(words)) for words in own)[1]]
        for order in ORDERS[:highest]:
            most: Grams = Counter()
            for words in own:
                most |= _grams(words, order)
            given = _grams(candidate, order)
            row += [(given & most).total(), given.total()]
        rows.append(row)
    return rows


def _bleu(sums: Sequence[float]) -> float:
    wanted_length, matched, offered = sums[0], sums[1::2], sums[2::2]
    brevity = math.exp(min(1 - wanted_length / offered[0], 0)) if offered[0] else 0.0
    # The benchmark's own smoothing.
    precisions = [(found + 1e-15) / (whole + 1e-9) for found, whole in zip(matched, offered, strict=True)]
    return brevity * math.prod(precisions) ** (1 / len(precisions))


def _rouge_counts(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[list[float]]:
    return [[value, 1] for value in map(_rouge_l, candidates, references)]


CIDER_D, ROUGE_L = Corpus(_cider_d, ratio), Corpus(_rouge_counts, ratio)
BLEU_1, BLEU_2, BLEU_3, BLEU_4 = (Corpus(partial(_bleu_counts, highest=order), _bleu) for order in ORDERS)
CAPTION_SCORES = {
    "CIDEr-D": CIDER_D,
    "BLEU-1": BLEU_1,
    "BLEU-2": BLEU_2,
    "BLEU-3": BLEU_3,
    "BLEU-4": BLEU_4,
    "ROUGE-L": ROUGE_L,
}


def _rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    """The best precision and the best recall may come from different references."""
    shared = [(length, len(words)) for words in references if (length := _common_subsequence(candidate, words))]
    if not shared:
        return 0.0
    precision = max(length for length, _ in shared) / len(candidate)
    recall = max(length / whole for length, whole in shared)
    return (1 + ROUGE_BETA**2) * precision * recall / (recall + ROUGE_BETA**2 * precision)


def _grams(words: Words, order: int) -> Grams:
    return Counter(zip(*(words[start:] for start in range(order)), strict=False))


def _common_subsequence(first: Words, second: Words) -> int:
    above = [0] * (len(second) + 1)
    for word in first:
        row = [0]
        for column, other in enumerate(second):
            row.append(above[column] + 1 if word == other else max(row[-1], above[column + 1]))
        above = row
    return above[-1]


def iou(first: Sequence[float], second: Sequence[float]) -> float:
    """Intersection over union; 0 if either is empty or inside out."""
    shared = _area([*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])])
    return shared / (_area(first) + _area(second) - shared) if shared else 0.0


def _area(box: Sequence[float]) -> float:
    left, top, right, bottom = box
    return max(right - left, 0) * max(bottom - top, 0)
