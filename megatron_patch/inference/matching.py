"""The scores of a short answer, each by the reference that suits it best."""

import itertools
import re
from typing import TYPE_CHECKING

from megatron_patch.inference.vqa import ARTICLES, LEAST_REFERENCES, respelt, vqa_accuracy

if TYPE_CHECKING:
    from megatron_patch.inference.scoring import Answered

ANLS_THRESHOLD = 0.5
RELAXED_TOLERANCE = 0.05

_PLAIN = str.maketrans("\u2212\u2013\u2018\u2019\u201c\u201d_", "--''\"\" ")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
#: As in "t-shirt" and "2-year-old", but not in "x-y" or "5-3".
_HYPHEN = re.compile(r"(?<=[^\W\d]{2})-(?=\w)|(?<=\w)-(?=[^\W\d]{2})|(?<=[^\W\d]{2}) -+ (?=[^\W\d]{2})")
_TOKEN = re.compile(r"""(?:[\w']|\.(?=\d))+|!=|[^\s,;?!"`]""")
_FORMULA = re.compile(r"[-+*/^=<>\u00d7\u00f7]|\d, ?\d")


def exact_match(row: "Answered") -> float:
    return float(row.answer.strip() in row.references)


def normalized_match(row: "Answered") -> float:
    return float(normalised(row.answer) in map(normalised, row.references))


def challenge_accuracy(row: "Answered") -> float | None:
    return vqa_accuracy(row.answer, row.votes) if len(row.votes) >= LEAST_REFERENCES else None


def anls(row: "Answered") -> float:
    """Biten et al. 2019, equation 1: one minus the normalised edit distance, or 0 if that distance reaches a half."""
    answer, *references = (" ".join(text.lower().split()) for text in (row.answer, *row.references))
    return max(_similarity(answer, reference) for reference in references)


def relaxed_accuracy(row: "Answered") -> float:
    """ChartQA's, as Pix2Struct computes it: a number may be 5% off, and a text may differ in case."""
    return float(any(_is_close(row.answer.strip(), reference) for reference in row.references))


def normalised(text: str) -> str:
    """Like the VQA challenge's normalisation, but signs, operators and the brackets of a formula stay."""
    text = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), text.lower().translate(_PLAIN))
    text = _HYPHEN.sub(" ", re.sub(r"\.(?!\d)", "", text))
    if not _FORMULA.search(text):
        text = re.sub(r"[()\[\]{}]", " ", text)
    pairs = itertools.pairwise([*_TOKEN.findall(text), ""])
    # In "a > b" and in "vitamin a" it is no article.
    return " ".join(respelt(word) for word, after in pairs if not (word in ARTICLES and re.match(r"[\w$#]", after)))


def _similarity(first: str, second: str) -> float:
    longest = max(len(first), len(second), 1)
    if abs(len(first) - len(second)) / longest >= ANLS_THRESHOLD:  # spares the work on a rambling answer
        return 0.0
    distance = _edit_distance(first, second) / longest
    return 1 - distance if distance < ANLS_THRESHOLD else 0.0


def _edit_distance(first: str, second: str) -> int:
    above = list(range(len(second) + 1))
    for char in first:
        row = [above[0] + 1]
        for column, other in enumerate(second):
            row.append(min(above[column] + (char != other), above[column + 1] + 1, row[-1] + 1))
        above = row
    return above[-1]


def _is_close(answer: str, reference: str) -> bool:
    given, wanted = _number(answer), _number(reference)
    if given is not None and wanted:
        return abs(given - wanted) / abs(wanted) <= RELAXED_TOLERANCE
    return answer.lower() == reference.lower()


def _number(text: str) -> float | None:
    try:
        return float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
