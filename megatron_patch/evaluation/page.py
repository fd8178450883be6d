"""The rows on which each model did better and worse than the first: one HTML file with no scripts and no links."""

import base64
import io
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.skips import Skip
from megatron_patch.errors import printable
from megatron_patch.evaluation.comparison import (
    LOSS,
    Evaluated,
    Paired,
    compare,
    counts_for,
    draws_in,
    formatted,
    have_same_labels,
    of_sums,
    pair,
    shared,
    title_of,
)
from megatron_patch.files import write_text, writing
from megatron_patch.inference.calls import with_calls
from megatron_patch.inference.scoring import Line

type Pictures = Callable[[int], Iterable[Image.Image]]  #: of the row at a position

_CARDS, _CARDS_OF_A_LIST = 240, 12
_PICTURES, _SIDE, _PICTURE_BYTES = 4, 640, 12_000_000
_REFERENCES, _CHARACTERS = 5, 1000
_ROUNDING = 1e-5  #: two layouts give losses this far apart


@dataclass(frozen=True)
class Change:
    position: int
    lines: tuple[Line, Line]  #: the first model's and the later one's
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
    lists: list[tuple[str, int, list[Change]]]  #: a title, how many rows it is true of, and those that changed most


def write_page(
    path: Path, evaluated: Sequence[Evaluated], metrics: Sequence[str], open_pictures: Callable[[set[int]], Pictures]
) -> None:
    """Rows are ranked by the first of the `metrics` that applies, or else by loss.

    `open_pictures` gets the positions of the rows that are shown. Only the first few pictures of each are taken.
    """
    rows, later = pair(evaluated), range(1, len(evaluated))
    cards = max(min(_CARDS_OF_A_LIST, _CARDS // (2 * len(later) or 1)), 1)
    sections = [_section(evaluated[model].name, model, rows, metrics, cards) for model in later]
    album = _Album(open_pictures({each.position for own in sections for *_, shown in own.lists for each in shown}))
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(str(value)),
    )
    html = environment.get_template("page.html.jinja").render(
        comparison=compare(evaluated, metrics), sections=sections, title_of=title_of, card_of=partial(_card, album)
    )
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, html)


class _Album:
    """Hands out pictures until the page has its fill."""

    def __init__(self, pictures: Pictures) -> None:
        self._pictures, self._bytes_left = pictures, _PICTURE_BYTES

    def of(self, position: int) -> tuple[list[str], str]:
        if self._bytes_left <= 0:
            return [], "The page has no room for more pictures."
        try:
            pictures = list(itertools.islice(self._pictures(position), _PICTURES + 1))
            shown = [_as_jpeg(picture, _SIDE // min(len(pictures), 2)) for picture in pictures[:_PICTURES]]
        except (MediaError, Skip, OSError) as error:
            return [], f"Cannot show its pictures: {error}"
        self._bytes_left -= sum(map(len, shown))
        return shown, f"The first {_PICTURES} pictures." if len(pictures) > _PICTURES else ""


def _section(name: str, model: int, rows: Sequence[Paired], metrics: Sequence[str], cards: int) -> Section:
    for measure in (*metrics, LOSS):
        if (own := shared(measure, rows)) and (measure != LOSS or have_same_labels(own, model)):
            break
    else:
        return Section(name, None, 0, [])
    changes, lists = _changes(measure, rows, model), []
    for title, sign in (("Better", 1), ("Worse", -1)):
        changed = sorted((each for each in changes if sign * each.gain > _ROUNDING), key=lambda each: -abs(each.gain))
        lists.append((title, len(changed), changed[:cards]))
    return Section(name, measure, len(changes), lists)


def _changes(measure: str, rows: Sequence[Paired], model: int) -> list[Change]:
    positions = {id(paired): position for position, paired in enumerate(rows)}
    draws, changes = draws_in(shared(measure, rows)), []
    scores = (map(of_sums(measure), counts_for(measure, draws, each).tolist()) for each in (0, model))
    for (row, *_), before, after in zip(draws, *scores, strict=True):
        old, new = (math.inf if math.isnan(value) else value for value in (before, after))
        gain = old - new if measure == LOSS else new - old
        changes.append(Change(positions[id(row)], (row[0], row[model]), before, after, gain))
    return changes


def _card(album: _Album, change: Change, measure: str) -> Card:
    first, later = change.lines
    references = list(dict.fromkeys(first.get("references", ())))
    more = [f"and {len(references) - _REFERENCES} more"] if len(references) > _REFERENCES else []
    label = [f"{key} {first[key]}" for key in ("row", "id") if first.get(key) is not None]
    return Card(
        _cut(", ".join([str(first.get("source") or first.get("dataset")), *label])),
        *album.of(change.position),
        _cut(first.get("question", "")),
        [*map(_cut, references[:_REFERENCES]), *more],
        [
            (formatted(measure, value), _cut(with_calls(line.get("answer", ""), line.get("tool_calls", ()))))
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
