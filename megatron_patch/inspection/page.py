"""One HTML file with no scripts and no links: the summary, a histogram, and samples as the model gets them."""

import base64
import io
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.pixels import load_frames
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Record
from megatron_patch.data.skips import Skip
from megatron_patch.inspection.samples import Sample, as_skip
from megatron_patch.inspection.summary import Summary
from megatron_patch.inspection.survey import Survey
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.sample import TokenizedSample

_BARS = 32
_ROWS_SHOWN = 3
_VISUALS_SHOWN = 8
_FRAMES_SHOWN = 4
_DROPPED_CHARACTERS = 600


@dataclass(frozen=True)
class Run:
    """Neighbouring tokens of one kind."""

    text: str
    tokens: int
    trained: bool
    kind: str  #: "text", "control" or "media"


@dataclass(frozen=True)
class Figure:
    frames: list[str]  #: JPEG files in base64, at the size that the model gets
    caption: str


@dataclass(frozen=True)
class RowView:
    caption: str
    runs: list[Run]
    figures: list[Figure]


@dataclass(frozen=True)
class Card:
    label: str
    rows: list[RowView] = field(default_factory=list)
    drop: Skip | None = None
    text: str = ""  #: the beginning of a dropped sample


def render_page(survey: Survey, summary: Summary, inputs: ChatInputs, *, data: str, model: str, cards: int) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template("page.html.jinja").render(
        data=data,
        model=model,
        summary=summary,
        bars=_histogram(survey.total.lengths),
        cards=[_card(sample, survey, inputs) for sample in survey.examples(cards)],
    )


def _histogram(lengths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each bar's least and greatest length, and its count."""
    if not lengths:
        return []
    width = math.ceil(max(lengths) / _BARS)
    counts = np.bincount((np.asarray(lengths) - 1) // width).tolist()
    return [(number * width + 1, (number + 1) * width, count) for number, count in enumerate(counts)]


def _card(sample: Sample, survey: Survey, inputs: ChatInputs) -> Card:
    try:
        pieces = survey.encode(sample)
        members = sample.members()
        rows = [_row(piece, members, inputs) for piece in pieces[:_ROWS_SHOWN]]
    except (Skip, MediaError) as error:
        text = _plain_text(sample.record) if isinstance(sample.record, Record) else ""
        return Card(sample.label, drop=as_skip(error), text=text)
    if len(pieces) > 1:
        rows = [replace(row, caption=f"Row {n} of {len(pieces)}: {row.caption}") for n, row in enumerate(rows, 1)]
    return Card(sample.label, rows)


def _plain_text(record: Record) -> str:
    text = "\n".join(
        f"{turn.role}: " + "".join(part if isinstance(part, str) else f"[{part.modality}]" for part in turn.parts)
        for turn in record.turns
    )
    return text[:_DROPPED_CHARACTERS] + "…" * (len(text) > _DROPPED_CHARACTERS)


def _row(piece: TokenizedSample, members: Mapping[str, bytes], inputs: ChatInputs) -> RowView:
    runs = _runs(piece, inputs)
    caption = f"{piece.length:,} tokens, {sum(run.tokens for run in runs if run.trained):,} trained"
    if piece.shrunk:
        caption += "; media made smaller to fit"
    if len(piece.spans) > _VISUALS_SHOWN:
        caption += f"; the first {_VISUALS_SHOWN} of {len(piece.spans)} media shown"
    return RowView(caption, runs, [_figure(visual, members) for _, visual in piece.spans[:_VISUALS_SHOWN]])


def _runs(piece: TokenizedSample, inputs: ChatInputs) -> list[Run]:
    kinds = dict.fromkeys(inputs.control_ids, "control") | dict.fromkeys(inputs.placeholder_ids.values(), "media")
    trained = [False, *piece.labelled[1:].tolist()]  # nothing predicts a row's first token
    tokens = zip(piece.ids.tolist(), trained, strict=True)
    runs = []
    for (kind, is_trained), group in itertools.groupby(tokens, lambda token: (kinds.get(token[0], "text"), token[1])):
        ids = [token_id for token_id, _ in group]
        text = inputs.tokenizer.decode(ids[:1] if kind == "media" else ids, clean_up_tokenization_spaces=False)
        runs.append(Run(text, len(ids), is_trained, kind))
    return runs


def _figure(visual: Visual, members: Mapping[str, bytes]) -> Figure:
    (height, width), (source_height, source_width) = visual.size, visual.source_size
    caption = f"{source_width}\u00d7{source_height} → {width}\u00d7{height}, {visual.tokens:,} tokens"
    if visual.modality == "video":
        count = len(visual.frame_indices or visual.members)
        shown = np.unique(np.linspace(0, count - 1, _FRAMES_SHOWN).round().astype(int))
        caption += f"; {len(shown)} of {count} frames, {visual.seconds_per_grid:.3g} s per time step"
        if visual.frame_indices:
            visual = replace(visual, frame_indices=tuple(visual.frame_indices[number] for number in shown))
        else:
            visual = replace(visual, members=tuple(visual.members[number] for number in shown))
    frames = []
    for frame in load_frames(visual, members):
        file = io.BytesIO()
        Image.fromarray(frame.permute(1, 2, 0).contiguous().numpy()).save(file, "JPEG", quality=88, subsampling=0)
        frames.append(base64.b64encode(file.getvalue()).decode())
    return Figure(frames, caption)
