"""A conversation or a document: its tokens, and its pictures with their boxes and points."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from PIL import Image

from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.foreign import EitherReading
from megatron_patch.data.media.pixels import Member, to_pillow
from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Box, Point, Record, Reference
from megatron_patch.inspection.views import Figure, RowView, Shape, TextRun, as_jpeg, resizing
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.models.locate import Location
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import TokenizedSample
from megatron_patch.tasks.chat.template import PLAIN, REASONED, TOOL_SAMPLES

_VISUALS_SHOWN = 8
_FRAMES_SHOWN = 4


@dataclass(frozen=True)
class ChatViewer:
    inputs: ChatInputs
    encoder: ChatTaskEncoder
    has_media_tokens: ClassVar[bool] = True
    split_samples: ClassVar[str] = "are documents that take several rows"
    counted: ClassVar[Mapping[str, str]] = {
        "stripped_reasoning": "answers whose reasoning the chat template leaves out",
        "dropped_turns": "answers left out since they come before the first question",
        TOOL_SAMPLES: "samples with tools",
        REASONED: "answers that train their reasoning",
        PLAIN: "answers without reasoning, whose empty <think> block is not trained",
        "empty_reasoning": "answers that teach the model not to reason, since its template cannot turn thinking off",
    }

    @classmethod
    def open(cls, location: Location, config: Config, training: bool) -> Self:
        inputs = location.family.inputs(location.files, config.data)
        return cls(inputs, ChatTaskEncoder(inputs, config.data.seq_length, augment=training))

    @staticmethod
    def tokens(piece: TokenizedSample) -> tuple[int, int]:
        return sum(visual.tokens for _, visual in piece.spans), int(piece.labelled[1:].sum())

    def row(self, piece: TokenizedSample, record: Record, members: Mapping[str, bytes]) -> RowView:
        caption = f"{piece.length:,} tokens, {self.tokens(piece)[1]:,} trained"
        if piece.shrunk:
            caption += "; media made smaller to fit"
        if reduced := list(filter(None, self.encoder.reductions(record, [piece]))):
            caption += f"; {len(reduced)} image(s) below their own size"
        if piece.counts.get("stripped_reasoning"):
            caption += "; reasoning left out"
        if record.uses_tools:
            calls, results = sum(len(each.calls) for each in record.turns), [t.role for t in record.turns].count("tool")
            caption += f"; {len(record.tools)} tool(s), {calls} call(s), {results} result(s)"
        if piece.weights is not None:
            weights = dict.fromkeys(piece.weights[piece.labelled].tolist())
            caption += f"; loss weights {', '.join(f'{weight:g}' for weight in weights)}"
        if len(piece.spans) > _VISUALS_SHOWN:
            caption += f"; the first {_VISUALS_SHOWN} of {len(piece.spans)} media shown"
        return RowView(caption, self._runs(piece), self.figures(piece, record, members))

    def figures(self, piece: TokenizedSample, record: Record, members: Mapping[str, bytes]) -> list[Figure]:
        if isinstance(members, EitherReading):
            readings = {"false": dict(members), "true": members.swapped}
            return [
                replace(figure, caption=f"data.swap_red_blue={value}: {figure.caption}")
                for value, reading in readings.items()
                for figure in self.figures(piece, record, reading)
            ]
        figures = []
        for _, visual in piece.spans[:_VISUALS_SHOWN]:
            if visual.modality == "video":
                figures.append(self._video(visual, members))
            else:
                shapes = list(_stored_shapes(record, visual)) or list(self._typed_shapes(record, visual))
                figures.append(image_figure(visual, self.pictures(visual, members), shapes))
        return figures

    def pictures(self, visual: Visual, members: Mapping[str, Member]) -> list[Image.Image]:
        """Tiles are joined again. A thumbnail follows them."""
        frames = list(map(to_pillow, self.inputs.frames(visual, members)))
        if not visual.tiles:
            return frames
        (columns, rows), whole = visual.tiles, Image.new("RGB", visual.size[::-1])
        for place, tile in enumerate(frames[: columns * rows]):
            whole.paste(tile, (place % columns * tile.width, place // columns * tile.height))
        return [whole, *frames[columns * rows :]]

    def _runs(self, piece: TokenizedSample) -> list[TextRun]:
        inputs, runs = self.inputs, []
        kinds = dict.fromkeys(inputs.control_ids, "control") | dict.fromkeys(inputs.placeholder_ids.values(), "media")
        trained = [False, *piece.labelled[1:].tolist()]  # nothing predicts a row's first token
        tokens = zip(piece.ids.tolist(), trained, strict=True)
        for (kind, is_trained), group in itertools.groupby(tokens, lambda each: (kinds.get(each[0], "text"), each[1])):
            ids = [token_id for token_id, _ in group]
            text = inputs.tokenizer.decode(ids[:1] if kind == "media" else ids, clean_up_tokenization_spaces=False)
            runs.append(TextRun(text, len(ids), is_trained, kind))
        return runs

    def _video(self, visual: Visual, members: Mapping[str, bytes]) -> Figure:
        count = len(visual.frame_indices or visual.members)
        shown = np.unique(np.linspace(0, count - 1, _FRAMES_SHOWN).round().astype(int))
        caption = f"{_sizes(visual)}; {len(shown)} of {count} frames"
        if visual.seconds_per_grid:
            caption += f", {visual.seconds_per_grid:.3g} s per time step"
        if visual.frame_indices:
            visual = replace(visual, frame_indices=tuple(visual.frame_indices[number] for number in shown))
        else:
            visual = replace(visual, members=tuple(visual.members[number] for number in shown))
        return Figure(list(map(as_jpeg, self.pictures(visual, members))), caption)

    def _typed_shapes(self, record: Record, visual: Visual) -> Iterator[Shape]:
        """Boxes that the text spells out, where this family takes them to be. Any pair of numbers is not a point."""
        texts = [part for turn in record.turns for part in turn.parts if isinstance(part, str)]
        for text in dict.fromkeys([*texts, *record.answers]) if len(record.images) == 1 else ():
            for found in self.inputs.grounding.read(text, visual):
                if len(found.coordinates) == 4 or "point" in text:
                    yield _shape(found.coordinates, f"{found.label or ''} (typed in the text)".lstrip(), visual)


def image_figure(visual: Visual, pictures: Sequence[Image.Image], shapes: Sequence[Shape]) -> Figure:
    columns, rows = visual.tiles or (1, 1)
    caption = _sizes(visual)
    if columns * rows > 1:
        caption += f"; {columns}\u00d7{rows} tiles"
    if len(pictures) > 1:
        caption += " and a thumbnail"
    return Figure(list(map(as_jpeg, pictures)), caption, shapes, (columns, rows))


def _sizes(visual: Visual) -> str:
    return f"{resizing(visual.source_size, visual.size)}, {visual.tokens:,} tokens"


def _stored_shapes(record: Record, visual: Visual) -> Iterator[Shape]:
    for turn in record.turns:
        label = ""
        for part in turn.parts:
            if not isinstance(part, Box | Point):
                label = part.text if isinstance(part, Reference) else label if part in (",", ", ", " ") else ""
            elif record.images[part.image].member == visual.members[0]:
                yield _shape(part.xyxy if isinstance(part, Box) else part.xy, label, visual)


def _shape(coordinates: Sequence[float], label: str, visual: Visual) -> Shape:
    return Shape([share for xy in itertools.batched(coordinates, 2) for share in visual.to_unit(*xy)], label)
