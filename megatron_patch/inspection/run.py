"""`inspect`, from the data's path to the summary and the page: one HTML file with no scripts and no links."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from megatron_patch.config.data import DataConfig
from megatron_patch.config.schema import Config
from megatron_patch.data.browsing import AnnotationSamples, DatasetSamples, Sample, Samples, mixed
from megatron_patch.data.checks import check_keys
from megatron_patch.data.datasets.mixture import Mixture
from megatron_patch.data.datasets.opening import require_dataset
from megatron_patch.data.listing import Listed, holds_annotations, listed_in
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.image import decode_image
from megatron_patch.data.record import Box, Part, Record, Reference, Slot, Weight
from megatron_patch.data.skips import Skip, as_skip
from megatron_patch.data.sources.reading import Reading
from megatron_patch.data.workers import available_cores
from megatron_patch.errors import UserError
from megatron_patch.files import write_text, writing
from megatron_patch.inference.calls import tool_calls, with_calls
from megatron_patch.inspection.summary import Summary, summarise
from megatron_patch.inspection.survey import Survey
from megatron_patch.inspection.views import SHAPES_SHOWN, Figure, RowView, Shape, Viewer, as_jpeg, shares
from megatron_patch.models.locate import Location, locate_start
from megatron_patch.registry import resolved
from megatron_patch.runtime.process import select_device


def run_inspection(config: Config, page: Path, *, split: str | None, limit: int | None, cards: int) -> Summary:
    """Looks at `limit` samples, or at all, and writes a page that shows `cards` of them."""
    select_device("cpu")  # parts, adapters and new tokens import Megatron
    viewer = open_viewer(locate_start(config), config, training=split in (None, "train"))
    survey = Survey(open_samples(config.data, split), viewer)
    survey.run(limit, cards, min(config.data.workers, 2 * available_cores()))

    summary = summarise(survey, config.data)
    model = config.lora.path or config.model.path or f"{config.model.vision} with {config.model.language}"
    write_page(page, survey, summary, data=", ".join(config.data.paths), model=model, cards=cards)
    return summary


def open_viewer(location: Location, config: Config, training: bool) -> Viewer:
    viewer_class: type[Viewer] | None = resolved(location.choose_task(config).viewer)
    if viewer_class is None:
        raise UserError(f"The task {config.train.task or location.task} has no viewer. Give register_task one.")
    return viewer_class.open(location, config, training=training)


def write_page(page: Path, survey: Survey, summary: Summary, *, data: str, model: str, cards: int) -> None:
    html = render_page(survey, summary, data=data, model=model, cards=cards)
    with writing(page):
        page.parent.mkdir(parents=True, exist_ok=True)
        write_text(page, html)


def open_samples(config: DataConfig, split: str | None) -> Samples:
    """Without a `split`: all rows of a file, or else those that train."""

    def of_one(listed: Listed) -> Samples:
        if not holds_annotations(listed.address):
            data = Mixture((listed.member(),))
            return DatasetSamples(require_dataset(data, split or "train", config, to_inspect=True))
        sources = listed.sources()
        has_training = not listed.address.is_file and any(each.usual_split == "train" for each in sources)
        own_split = None if listed.validates else split or ("train" if has_training else None)
        return AnnotationSamples(
            listed.name, sources, Reading.of(config), split=own_split, resampling=config.resampling
        )

    if split == "val" and config.val_fraction:
        raise UserError("data.val_fraction draws its rows in sharding. Inspect the shards, or leave out --split.")
    check_keys(replace(config, val_fraction=0.0))
    validates = split == "val" and bool(config.val_paths)
    return mixed([each for each in listed_in(config) if each.validates == validates], of_one)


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
    text = "\n".join(
        f"{turn.role}: " + with_calls("".join(map(_plain_part, turn.parts)), tool_calls(turn.calls))
        for turn in record.turns
    )
    return text[:_DROPPED_CHARACTERS] + "…" if len(text) > _DROPPED_CHARACTERS else text


def _plain_part(part: Part) -> str:
    if isinstance(part, str | Reference):
        return part if isinstance(part, str) else part.text
    if isinstance(part, Weight):
        return ""
    return f"[{part.modality if isinstance(part, Slot) else 'box' if isinstance(part, Box) else 'point'}]"


def _plain_boxes(sample: Sample, record: Record) -> list[Figure]:
    boxes = record.payload.labelled_boxes() if record.payload else []
    if not boxes:
        return []
    try:
        picture = decode_image(sample.members().get(record.images[0].member, b""), bit_depth=record.images[0].bit_depth)
    except (Skip, MediaError):
        return []
    shapes = [Shape(shares(box, *picture.size), label) for box, label in boxes]
    picture.thumbnail((_DROPPED_SIDE, _DROPPED_SIDE))
    return [Figure([as_jpeg(picture)], "As annotated", shapes)]
