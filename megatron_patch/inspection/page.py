"""One HTML file with no scripts and no links: the summary, a histogram, and samples as the model gets them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from megatron_patch.data.browsing import Sample
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import decode_image
from megatron_patch.data.record import Box, Part, Record, Reference, Slot
from megatron_patch.data.skips import Skip, as_skip
from megatron_patch.inspection.summary import Summary
from megatron_patch.inspection.survey import Survey
from megatron_patch.inspection.views import SHAPES_SHOWN, Figure, RowView, Shape, as_jpeg, shares

_BARS = 32
_ROWS_SHOWN = 3
_DROPPED_CHARACTERS = 600
_DROPPED_SIDE = 640


@dataclass(frozen=True)
class Card:
    label: str
    rows: list[RowView] = field(default_factory=list)
    drop: Skip | None = None
    text: str = ""  #: the beginning of a dropped sample
    figures: list[Figure] = field(default_factory=list)  #: of a dropped sample's boxes


def render_page(survey: Survey, summary: Summary, *, data: str, model: str, cards: int) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html.jinja").render(
        data=data,
        model=model,
        summary=summary,
        bars=_histogram(survey.total.lengths),
        cards=[_card(sample, survey) for sample in survey.examples(cards)],
        shapes_shown=SHAPES_SHOWN,
    )


def _histogram(lengths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each bar's least and greatest length, and its count."""
    if not lengths:
        return []
    width = math.ceil(max(lengths) / _BARS)
    counts = np.bincount((np.asarray(lengths) - 1) // width).tolist()
    return [(number * width + 1, (number + 1) * width, count) for number, count in enumerate(counts)]


def _card(sample: Sample, survey: Survey) -> Card:
    record = sample.record
    if isinstance(record, Skip):
        return Card(sample.label, drop=record)
    try:
        pieces, members = survey.encode(sample), sample.members()
        rows = [survey.viewer.row(piece, record, members) for piece in pieces[:_ROWS_SHOWN]]
    except (Skip, MediaError) as error:
        return Card(sample.label, drop=as_skip(error), text=_plain_text(record), figures=_plain_boxes(sample, record))
    if len(pieces) > 1:
        rows = [replace(row, caption=f"Row {n} of {len(pieces)}: {row.caption}") for n, row in enumerate(rows, 1)]
    return Card(sample.label, rows)


def _plain_text(record: Record) -> str:
    text = "\n".join(f"{turn.role}: " + "".join(map(_plain_part, turn.parts)) for turn in record.turns)
    return text[:_DROPPED_CHARACTERS] + "…" * (len(text) > _DROPPED_CHARACTERS)


def _plain_part(part: Part) -> str:
    if isinstance(part, str | Reference):
        return part if isinstance(part, str) else part.text
    return f"[{part.modality if isinstance(part, Slot) else 'box' if isinstance(part, Box) else 'point'}]"


def _plain_boxes(sample: Sample, record: Record) -> list[Figure]:
    boxes = record.payload.labelled_boxes() if record.payload else []
    if not boxes:
        return []
    try:
        picture = decode_image(sample.members().get(record.images[0].member, b""))
    except (Skip, MediaError):
        return []
    shapes = [Shape(shares(box, *picture.size), label) for box, label in boxes]
    picture.thumbnail((_DROPPED_SIDE, _DROPPED_SIDE))
    return [Figure([as_jpeg(picture)], "As annotated", shapes)]
