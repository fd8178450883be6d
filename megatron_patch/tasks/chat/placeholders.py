"""A visual's place in a sample: the family's text for it, with its placeholders repeated once for each token."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.skips import Skip
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.sample import TokenizedSample
from megatron_patch.tasks.chat.tokens import Segment


@dataclass(frozen=True)
class Block:
    """A visual, laid out."""

    visual: Visual
    segments: list[Segment]
    runs: int  #: the placeholders among them


class Placeholders:
    def __init__(self, inputs: ChatInputs, control_tokens: Mapping[str, int]) -> None:
        self._inputs = inputs
        self._control_tokens = control_tokens
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(control_tokens, key=len, reverse=True)))})")

    def block(self, visual: Visual, in_document: bool = False) -> Block:
        pieces = filter(None, self._splitter.split(self._inputs.lay_out(visual, in_document)))
        segments = [Segment(self._control_tokens.get(piece, piece)) for piece in pieces]
        return Block(visual, segments, segments.count(Segment(self._inputs.placeholder_ids[visual.modality])))

    def sample(self, key: str, ids: Sequence[int], labelled: Sequence[int], blocks: Sequence[Block]) -> TokenizedSample:
        short = np.array(ids, dtype=np.int32)
        places = np.flatnonzero(np.logical_or.reduce([short == each for each in self._inputs.placeholder_ids.values()]))
        runs = np.array([block.runs for block in blocks], dtype=np.int64)
        repeats = np.ones(len(short), dtype=np.int64)
        repeats[places] = np.repeat([block.visual.tokens // block.runs for block in blocks], runs)
        added = repeats[places] - 1
        starts = (places + np.cumsum(added) - added)[np.cumsum(runs) - runs].tolist()
        return TokenizedSample(
            __key__=key,
            __restore_key__=(),
            ids=short.repeat(repeats),
            labelled=np.array(labelled, dtype=bool).repeat(repeats),
            spans=[(start, block.visual) for start, block in zip(starts, blocks, strict=True)],
            shrunk=False,
            members={},
        )


def too_long(text_tokens: int, media_tokens: int, seq_length: int, counted_in_part: bool = False) -> Skip:
    text = f"at least {text_tokens}" if counted_in_part else text_tokens
    return Skip(
        "too_long",
        f"it needs {text} tokens for text and {media_tokens} for media, and data.seq_length is {seq_length}",
    )
