"""The rows on which each model did better and worse than the first: one HTML file with no scripts and no links."""

import base64
import io
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.skips import Skip
from megatron_patch.errors import printable
from megatron_patch.evaluation.comparison import (
    LOSS,
    Evaluated,
    Line,
    Paired,
    compare,
    counts_of,
    draws_of,
    formatted,
    have_same_labels,
    pair,
    shared,
    sums_to_score,
    title_of,
)
from megatron_patch.files import write_text, writing

type Pictures = Callable[[Line], Iterable[Image.Image]]

_CARDS, _CARDS_OF_A_LIST = 240, 12
_PICTURES, _SIDE, _PICTURE_BYTES = 4, 640, 12_000_000
_REFERENCES, _CHARACTERS = 5, 1000
_ROUNDING = 1e-5  #: two layouts give losses this far apart


@dataclass(frozen=True)
class Change:
    row: Paired
    before: float
    after: float
    gain: float


@dataclass(frozen=True)
class Card:
    label: str
    pictures: list[str]  #: JPEG files in base64
    remark: str  #: on the pictures
    question: str
    references: list[str]
    results: list[tuple[str, str]]  #: the score and the answer, of the first model and of the later one


@dataclass(frozen=True)
class Section:
    model: str
    measure: str | None  #: None if no row can be compared
    rows: int
    lists: list[tuple[str, int, list[Card]]]  #: a title, how many rows it is true of, and those that changed most


def write_page(path: Path, evaluated: Sequence[Evaluated], metrics: Sequence[str], pictures: Pictures) -> None:
    """Rows are ranked by the first of the `metrics` that applies, or else by loss.

    `pictures` is asked only about rows that are shown, and only its first few are taken.
    """
    rows, comparison, album = pair(evaluated), compare(evaluated, metrics), _Album(pictures)
    later = range(1, len(evaluated))
    cards = max(min(_CARDS_OF_A_LIST, _CARDS // (2 * len(later) or 1)), 1)
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(str(value)),
    )
    html = environment.get_template("page.html.jinja").render(
        comparison=comparison,
        sections=[_section(evaluated[model].name, model, rows, metrics, cards, album) for model in later],
    )
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, html)


class _Album:
    """Hands out pictures until the page has its fill."""

    def __init__(self, pictures: Pictures) -> None:
        self._pictures, self._bytes_left = pictures, _PICTURE_BYTES

    def of(self, line: Line) -> tuple[list[str], str]:
        if self._bytes_left <= 0:
            return [], "The page has no room for more pictures."
        try:
            pictures = list(itertools.islice(self._pictures(line), _PICTURES + 1))
            shown = [_as_jpeg(picture, _SIDE // min(len(pictures), 2)) for picture in pictures[:_PICTURES]]
        except (MediaError, Skip, OSError) as error:
            return [], f"Cannot show its pictures: {error}"
        self._bytes_left -= sum(map(len, shown))
        return shown, f"The first {_PICTURES} pictures." if len(pictures) > _PICTURES else ""


def _section(
    name: str, model: int, rows: Sequence[Paired], metrics: Sequence[str], cards: int, album: _Album
) -> Section:
    for measure in (*metrics, LOSS):
        if (own := shared(measure, rows)) and (measure != LOSS or have_same_labels(own, model)):
            break
    else:
        return Section(name, None, 0, [])
    changes, lists = _changes(measure, own, model), []
    for title, sign in (("Better", 1), ("Worse", -1)):
        changed = sorted((each for each in changes if sign * each.gain > _ROUNDING), key=lambda each: -abs(each.gain))
        lists.append((title, len(changed), [_card(each, measure, model, album) for each in changed[:cards]]))
    return Section(name, title_of(measure), len(changes), lists)


def _changes(measure: str, rows: Sequence[Paired], model: int) -> list[Change]:
    draws, changes = draws_of(rows), []
    scores = (map(sums_to_score(measure), counts_of(measure, draws, each).tolist()) for each in (0, model))
    for draw, before, after in zip(draws, *scores, strict=True):
        old, new = (math.inf if math.isnan(value) else value for value in (before, after))
        changes.append(Change(draw[0], before, after, old - new if measure == LOSS else new - old))
    return changes


def _card(change: Change, measure: str, model: int, album: _Album) -> Card:
    first, later = change.row[0][0], change.row[model][0]
    references = list(dict.fromkeys(first.get("references", ())))
    more = [f"and {len(references) - _REFERENCES} more"] if len(references) > _REFERENCES else []
    label = [f"{key} {first[key]}" for key in ("row", "id") if first.get(key) is not None]
    return Card(
        _cut(", ".join([str(first.get("source") or first.get("dataset")), *label])),
        *album.of(first),
        _cut(first.get("question", "")),
        [*map(_cut, references[:_REFERENCES]), *more],
        [
            (formatted(measure, value), _cut(line.get("answer", "")))
            for value, line in ((change.before, first), (change.after, later))
        ],
    )


def _cut(text: str) -> str:
    """Its middle goes, since a long question or answer often ends with what matters."""
    half = _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _as_jpeg(picture: Image.Image, side: int) -> str:
    small, file = picture.convert("RGB"), io.BytesIO()
    small.thumbnail((side, side))
    small.save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
