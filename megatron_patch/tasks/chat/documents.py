"""A document is trained whole and without a template. A long one is split into rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, Slot, Turn, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.placeholders import Block, Placeholders, too_long
from megatron_patch.tasks.chat.sample import TokenizedSample
from megatron_patch.tasks.chat.tokens import Encoded, Segment, TextTokenizer

type Entries = Sequence[ImageEntry | VideoEntry]
type Plans = Callable[[Entries], Iterator[list[Visual]]]


class DocumentTokenizer:
    def __init__(self, inputs: ChatInputs, text: TextTokenizer, placeholders: Placeholders) -> None:
        self._inputs = inputs
        self._text = text
        self._placeholders = placeholders

    def rows(
        self, key: str, turns: Sequence[Turn], entries: Entries, plans: Plans, seq_length: int
    ) -> list[TokenizedSample]:
        shrinking = [plans([entry]) for entry in entries]
        wanted = [next(each)[0] for each in shrinking]
        texts = self._texts(turns, wanted, ended=True)
        if not entries and len(texts[0][0]) < 2 + len(self._inputs.start_ids):
            raise Skip("no_labels", "it is empty")
        # Each medium leaves room for the text after it, up to half a row, so that a caption stays with its image.
        visuals = [
            self._fit(visual, smaller, max(2, min(len(following), seq_length // 2)), seq_length)
            for visual, smaller, (following, _) in zip(wanted, shrinking, texts[1:], strict=True)
        ]
        if visuals != wanted:  # boxes may count the resized pixels
            texts = self._texts(turns, visuals, ended=True)
        whole, blocks = self._join(key, texts, visuals)
        firsts = [first for first, _ in whole.spans]
        pieces = []
        for start, end in split_document(whole.length, blocks, seq_length):
            inside = whole.spans[bisect_left(firsts, start) : bisect_left(firsts, end)]
            moved = [(first - start, visual) for first, visual in inside]
            ids, labelled, shrunk = whole.ids[start:end], whole.labelled[start:end], start == 0 and visuals != wanted
            pieces.append(replace(whole, ids=ids, labelled=labelled, spans=moved, shrunk=shrunk))
        if reasoned := sum(bool(turn.reasoning) for turn in turns):  # only a template could place it
            pieces[0].counts = {"stripped_reasoning": reasoned}
        return pieces

    def opening(self, key: str, turns: Sequence[Turn], entries: Entries, plans: Plans, room: int) -> TokenizedSample:
        """In one piece, and without the end token."""
        for step, visuals in enumerate(plans(entries)):
            whole, _ = self._join(key, self._texts(turns, visuals, ended=False), visuals)
            if not whole.length:
                raise Skip("bad_record", "it is empty")
            if whole.length <= room:
                return replace(whole, shrunk=step > 0)
        media_tokens = sum(visual.tokens for visual in visuals)
        raise too_long(whole.length - media_tokens, media_tokens, room)

    def _texts(self, turns: Sequence[Turn], visuals: list[Visual], ended: bool) -> list[Encoded]:
        """What comes before, between and after the media."""
        images = [visual for visual in visuals if visual.modality == "image"]
        stretches: list[list[Segment]] = [[]]
        for part in self._inputs.grounding.write([part for turn in turns for part in turn.parts], images):
            if isinstance(part, Slot):
                stretches.append([])
            else:
                stretches[-1].append(Segment(part, labelled=True))
        if ended:
            stretches[-1].append(Segment(self._inputs.end_of_document_id, labelled=True))
        return [self._text.encode(stretch, first=place == 0) for place, stretch in enumerate(stretches)]

    def _fit(self, visual: Visual, smaller: Iterator[list[Visual]], text_tokens: int, seq_length: int) -> Visual:
        while (length := self._block(visual)[2]) + text_tokens > seq_length and (plan := next(smaller, None)):
            (visual,) = plan
        if length + 2 > seq_length:
            raise too_long(length - visual.tokens + 2, visual.tokens, seq_length)
        return visual

    def _block(self, visual: Visual) -> tuple[Block, Sequence[int], int]:
        """With its ids, and its length once the placeholders are repeated."""
        block = self._placeholders.block(visual, in_document=True)
        ids, _ = self._text.encode(block.segments, first=False)
        return block, ids, len(ids) - block.runs + visual.tokens

    def _join(
        self, key: str, texts: list[Encoded], visuals: list[Visual]
    ) -> tuple[TokenizedSample, list[tuple[int, int]]]:
        """The whole document, and the range of tokens that each medium takes."""
        ids, labelled = texts[0][0][:], texts[0][1][:]
        blocks, ranges, done = [], [], len(ids)
        for visual, (text_ids, text_labelled) in zip(visuals, texts[1:], strict=True):
            block, block_ids, length = self._block(visual)
            ids.extend(block_ids)
            labelled.frombytes(bytes(len(block_ids)))
            ids += text_ids
            labelled += text_labelled
            blocks.append(block)
            ranges.append((done, done + length))
            done += length + len(text_ids)
        return self._placeholders.sample(key, ids, labelled, blocks), ranges


def split_document(length: int, blocks: Sequence[tuple[int, int]], seq_length: int) -> list[tuple[int, int]]:
    """Token ranges of at most `seq_length`. `blocks` are the media's ranges, each at most `seq_length - 2` long.

    A cut goes before a group of media where it can, so that they stay with the text that follows them. A cut inside
    text repeats one token, because nothing predicts the first token of a row.
    """
    block_ends = {end for _, end in blocks}
    firsts = [first for first, _ in blocks]
    ranges = []
    start = 0
    while length - start > seq_length:
        limit = start + seq_length
        nearby = blocks[bisect_left(firsts, start) : bisect_right(firsts, limit)]
        inside = [first for first, _ in nearby if first > start]
        before_groups = [first for first in inside if first not in block_ends]
        if before_groups:
            end = next_start = before_groups[-1]
        elif any(first < limit <= last for first, last in nearby):  # one group is longer than a row
            end = next_start = inside[-1]
        else:
            end, next_start = limit, limit - 1
        ranges.append((start, end))
        start = next_start
    return [*ranges, (start, length)]
