"""A pair: what its conversations begin with, and below that the rest of each, side by side."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from megatron_patch.config.schema import Config
from megatron_patch.data.record import Record
from megatron_patch.inspection.chat import ChatViewer
from megatron_patch.inspection.views import RowView
from megatron_patch.models.locate import Location
from megatron_patch.preference.encoder import PairEncoder
from megatron_patch.preference.keys import PreferenceKeys
from megatron_patch.preference.records import conversations
from megatron_patch.tasks.chat.samples import TokenizedSample


class PairViewer(ChatViewer):
    @classmethod
    def open(cls, location: Location, config: Config, training: bool) -> Self:
        inputs = location.family.inputs(location.files, config.data)
        return cls(inputs, PairEncoder(inputs, config.data.seq_length, PreferenceKeys.of(config), training))

    @staticmethod
    def tokens(piece: Any) -> tuple[int, int]:
        return piece.media_tokens, piece.labels

    def row(self, piece: Any, record: Record, members: Mapping[str, bytes]) -> RowView:
        def view(caption: str, part: TokenizedSample, conversation: Record) -> RowView:
            return RowView(caption, self._runs(part), self.figures(part, conversation, members))

        chosen, rejected = conversations(record)
        sides = [
            view(f"{name}: {side.labelled.sum():,} tokens scored", _part(side, piece.shared, side.length), conversation)
            for name, side, conversation in (("Chosen", piece.chosen, chosen), ("Rejected", piece.rejected, rejected))
        ]
        caption = f"{piece.length:,} tokens, of which {piece.shared:,} begin both conversations"
        if piece.margin:
            caption += f"; margin {piece.margin:g}"
        if piece.shrunk:
            caption += "; media made smaller to fit"
        if piece.counts.get("stripped_reasoning"):
            caption += "; reasoning left out"
        return replace(view(caption, _part(piece.chosen, 0, piece.shared), chosen), sides=sides)


def _part(piece: TokenizedSample, start: int, end: int) -> TokenizedSample:
    spans = [(first - start, visual) for first, visual in piece.spans if start <= first < end]
    weights = None if piece.weights is None else piece.weights[start:end]
    return replace(piece, ids=piece.ids[start:end], labelled=piece.labelled[start:end], spans=spans, weights=weights)
