"""The scores of a short answer, each by the reference that suits it best."""

import re
from typing import TYPE_CHECKING

from megatron_patch.inference.vqa import LEAST_REFERENCES, respelt, vqa_accuracy

if TYPE_CHECKING:
    from megatron_patch.inference.scoring import Answered

ANLS_THRESHOLD = 0.5
RELAXED_TOLERANCE = 0.05

_PLAIN = str.maketrans(
    "\u2212\u2013\u2014\u2018\u2019\u201c\u201d_\uff08\uff09\uff1a\u2022", "---''\"\" ():*"
) | str.maketrans(
    # Other scripts' stops, commas and quotes, and the ellipsis.
    dict.fromkeys("\u3002\u3001\uff0c\uff01\uff1f\uff1b\u0964\u060c\u061f\u00bf\u00a1\u2026", ";")
    | dict.fromkeys("\u00ab\u00bb\u201e\u300a\u300b\u300c\u300d\u300e\u300f", '"')
)
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_QUOTED = re.compile(r"(?<![a-z\d*)])('|\*{1,3})(?![\s*])(.{1,200}?)(?<![\s*])\1(?![a-z\d*(])")
_BULLET = re.compile(r"^[ \t]*[-*][ \t]+(?:an? )?(?=([^\W\d]+))", re.MULTILINE)
_JOINED = re.compile(r"(?<!\w)(\w+)(-|/| -+ | / )(?=(\w+))")
_FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan|cot)h?|log|exp|sqrt|abs")
#: Not the letter in "a > b", "vitamin a", "a, c", "a or c" or "a b c".
_ARTICLE = re.compile(
    r"""(?<![\w'])(?:the|an|a(?!\s+(?:and\b|or\b|[a-z](?![\w']|\s+(?!and\b|or\b)\w\w))))\s+(?=["`(\[]*[\w$#])"""
)
#: Not the colon of "3:4" or "x:y".
_COLON = re.compile(r"(?<=[^\W\d]{2}):|:(?!\s*\d|\w)")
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
    plain = _BULLET.sub(lambda found: "" if _is_word(found[1]) else found[0], _QUOTED.sub(r"\2", text))
    plain = _ARTICLE.sub("", _JOINED.sub(_parted, plain))
    plain = _COLON.sub(" ", re.sub(r"\.(?!\d)", "", plain))
    if not _FORMULA.search(plain):
        plain = re.sub(r"[()\[\]{}]", " ", plain)
    return " ".join(map(respelt, _TOKEN.findall(plain))) or text.strip()  # "?" is not the empty answer


def _parted(found: re.Match[str]) -> str:
    """The mark goes from "t-shirt", "2-year-old" and "black/white", but stays in "xy-1", "2-sin(x)" and "1/2"."""
    left, mark, right = found.groups()
    sides = (left, right)
    has_word = all(map(_is_word, sides)) or any(len(side) > 2 and _is_word(side) for side in sides)
    is_formula = any(map(_FUNCTION.fullmatch, sides)) or (mark != "-" and not (left + right).isalpha())
    return f"{left} " if has_word and not is_formula else found[0]


def _is_word(text: str) -> bool:
    """Rather than a number, a function or a product of variables."""
    can_be_spoken = len(text) > 3 or not text.isascii() or bool(re.search(r".[aeiou]|[aeiou].|..y$", text))
    return text.isalpha() and can_be_spoken and not _FUNCTION.fullmatch(text)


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
