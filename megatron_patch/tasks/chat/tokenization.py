"""A record to token ids, labels and the sizes of its media. No pixel is decoded here."""

import math
import random
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import TEXT_KINDS, Box, ImageEntry, Point, Record, Slot, Turn, VideoEntry
from megatron_patch.data.skips import Skip
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.tasks.chat.samples import TokenizedSample
from megatron_patch.tasks.chat.template import ChatTemplate
from megatron_patch.tasks.chat.tokens import Encoded, Segment, TextTokenizer


@dataclass(frozen=True)
class Block:
    """A visual, laid out."""

    visual: Visual
    segments: list[Segment]
    runs: int  #: the placeholders among them


class Placeholders:
    """The family's text for a visual, with its placeholders repeated once for each token."""

    def __init__(self, inputs: ChatInputs, control_tokens: Mapping[str, int]) -> None:
        self._inputs = inputs
        self._control_tokens = control_tokens
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(control_tokens, key=len, reverse=True)))})")

    def block(self, visual: Visual, in_document: bool = False) -> Block:
        pieces = filter(None, self._splitter.split(self._inputs.lay_out(visual, in_document)))
        segments = [Segment(self._control_tokens.get(piece, piece)) for piece in pieces]
        return Block(visual, segments, segments.count(Segment(self._inputs.placeholder_ids[visual.modality])))

    def sample(
        self, key: str, ids: Sequence[int], weights: Sequence[float], blocks: Sequence[Block]
    ) -> TokenizedSample:
        short = np.array(ids, dtype=np.int32)
        places = np.flatnonzero(np.logical_or.reduce([short == each for each in self._inputs.placeholder_ids.values()]))
        runs = np.array([block.runs for block in blocks], dtype=np.int64)
        repeats = np.ones(len(short), dtype=np.int64)
        repeats[places] = np.repeat([block.visual.tokens // block.runs for block in blocks], runs)
        added = repeats[places] - 1
        starts = (places + np.cumsum(added) - added)[np.cumsum(runs) - runs].tolist()
        factors = np.asarray(weights, dtype=np.float32)
        labelled = factors > 0
        return TokenizedSample(
            __key__=key,
            __restore_key__=(),
            ids=short.repeat(repeats),
            labelled=labelled.repeat(repeats),
            weights=None if (factors == labelled).all() else np.where(labelled, factors, 1).repeat(repeats),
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


#: A text is counted this far beyond a row, so that the message can say how long a row would have to be.
_COUNTED_BEYOND = 2**15


class RecordTokenizer:
    def __init__(self, inputs: ChatInputs, seq_length: int) -> None:
        self._inputs = inputs
        self._seq_length = seq_length
        self._text = TextTokenizer(inputs)
        self.template = ChatTemplate(inputs, self._text.control_tokens)
        self._placeholders = Placeholders(inputs, self._text.control_tokens)
        self._documents = DocumentTokenizer(inputs, self._text, self._placeholders)

    def tokenize(self, key: str, record: Record, rng: random.Random, augment: bool) -> list[TokenizedSample]:
        """One sample, or several for a long document. Raises Skip or MediaError."""
        entries = media_in_order(record)
        drawn = record.kind == "vqa" or (record.kind == "document" and record.answers)
        turns = (*record.turns, _draw_answer(record, rng)) if drawn else record.turns
        plans = partial(self._inputs.media_plans, settings=record.settings, rng=rng if augment else None)
        if record.kind == "document":
            return self._documents.rows(key, turns, entries, plans, self._seq_length)
        return [self.conversation(key, replace(record, turns=turns), plans(entries), self._seq_length, prompt=False)]

    def prompt(self, key: str, record: Record, reserve: int = 0) -> TokenizedSample:
        """What a model is given to write the record's last answer, or to go on with its document. Nothing is drawn.

        It leaves `reserve` tokens of a row free.
        """
        entries = media_in_order(record)
        room = self._seq_length - reserve
        plans = partial(self._inputs.media_plans, settings=record.settings)
        if record.kind == "document":
            piece = self._documents.opening(key, record.turns, entries, plans, room)
        else:
            turns = record.turns[:-1] if record.turns and record.turns[-1].role == "assistant" else record.turns
            given = entries[: sum(isinstance(part, Slot) for turn in turns for part in turn.parts)]
            piece = self.conversation(key, replace(record, turns=turns), plans(given), room, prompt=True)
        piece.labelled[:] = False
        return piece

    def conversation(
        self, key: str, record: Record, plans: Iterable[list[Visual]], room: int, prompt: bool
    ) -> TokenizedSample:
        """With the first plan that fits. The text is written anew for each, since boxes and timestamps follow it."""
        encoded, enough = None, room + _COUNTED_BEYOND
        for step, visuals in enumerate(plans):
            if step == 0:
                wanted = visuals
            blocks = [self._placeholders.block(visual) for visual in visuals]
            segments, counts = self._segments(record, blocks, prompt)
            if segments != encoded:
                encoded, (ids, weights) = segments, self._text.encode(segments, enough=enough)
            text_tokens = len(ids) - sum(block.runs for block in blocks)
            media_tokens = sum(visual.tokens for visual in visuals)
            if text_tokens + media_tokens <= room:
                piece = self._placeholders.sample(key, ids, weights, blocks)
                piece.shrunk = visuals != wanted
                piece.counts = {name: count for name, count in counts.items() if count}
                return piece
        raise too_long(text_tokens + self._seq_length - room, media_tokens, self._seq_length, len(ids) > enough)

    def _segments(self, record: Record, blocks: list[Block], prompt: bool) -> tuple[list[Segment], dict[str, int]]:
        images = [block.visual for block in blocks if block.visual.modality == "image"]
        _check_shapes(record, len(images))
        write = self._inputs.grounding.write
        turns = self._inputs.arrange([replace(turn, parts=write(turn.parts, images)) for turn in record.turns])
        if self._inputs.data.last_answer_only:
            turns = with_last_answer_only(turns)
        dropped = len(record.turns) - len(turns)
        if not prompt and not any(turn.role == "assistant" for turn in turns):
            raise Skip("no_labels", f"it has no assistant turn{' after a question' if dropped else ''}")
        if not prompt and all(turn.context for turn in turns if turn.role == "assistant"):
            which = "its last assistant turn" if self._inputs.data.last_answer_only else "each of its assistant turns"
            raise Skip("no_labels", f"{which} is only context")
        if not turns:
            raise Skip("bad_record", "it has no question")
        segments, counts = self.template.segments(turns, record.tools, [block.segments for block in blocks], prompt)
        return segments, {**counts, "dropped_turns": dropped}


def with_last_answer_only(turns: list[Turn]) -> list[Turn]:
    last = max((place for place, turn in enumerate(turns) if turn.role == "assistant"), default=0)
    return [replace(turn, context=turn.role == "assistant") for turn in turns[:last]] + turns[last:]


def _check_shapes(record: Record, images: int) -> None:
    shapes = (part for turn in record.turns for part in turn.parts if isinstance(part, Box | Point))
    if not all(0 <= shape.image < images for shape in shapes):
        raise Skip("bad_record", "a box or point lies on an image that it does not have")


def media_in_order(record: Record) -> list[ImageEntry | VideoEntry]:
    if record.kind not in TEXT_KINDS:
        if record.payload and (task := record.payload.trained_by):
            raise Skip("wrong_kind", f"it is a {record.kind}, which needs train.task={task}")
        raise Skip("wrong_kind", f"it holds {record.kind}, and no conversation")
    slots = [part.modality for turn in record.turns for part in turn.parts if isinstance(part, Slot)]
    if (slots.count("image"), slots.count("video")) != (len(record.images), len(record.videos)):
        raise Skip(
            "media_mismatch",
            f"its text marks {slots.count('image')} images and {slots.count('video')} videos, "
            f"but it has {len(record.images)} and {len(record.videos)}",
        )
    if any(video.frames < 1 or (not video.container and video.frames != len(video.members)) for video in record.videos):
        raise Skip("bad_record", "a video's frame count is wrong")
    if not all(video.shown for video in record.videos):
        raise Skip("bad_record", "a video's clip starts after its end")
    _check_shapes(record, len(record.images))
    images, videos = iter(record.images), iter(record.videos)
    return [next(images) if modality == "image" else next(videos) for modality in slots]


def _draw_answer(record: Record, rng: random.Random) -> Turn:
    if not record.answers:
        raise Skip("no_labels", "it has no answer")
    weights = record.answer_weights or (1.0,) * len(record.answers)
    if len(weights) != len(record.answers) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise Skip("bad_record", f"its {len(record.answers)} answers have the weights {list(weights)}")
    return Turn("assistant", (rng.choices(record.answers, weights)[0],))


type Entries = Sequence[ImageEntry | VideoEntry]
type Plans = Callable[[Entries], Iterator[list[Visual]]]


class DocumentTokenizer:
    """A document is trained whole and without a template. A long one is split into rows."""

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
            elif isinstance(part, str):
                stretches[-1].append(Segment(part, weight=1))
        if ended:
            stretches[-1].append(Segment(self._inputs.end_of_document_id, weight=1))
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
        ids, weights = texts[0][0][:], texts[0][1][:]
        blocks, ranges, done = [], [], len(ids)
        for visual, (text_ids, text_weights) in zip(visuals, texts[1:], strict=True):
            block, block_ids, length = self._block(visual)
            ids.extend(block_ids)
            weights.extend([0] * len(block_ids))
            ids += text_ids
            weights += text_weights
            blocks.append(block)
            ranges.append((done, done + length))
            done += length + len(text_ids)
        return self._placeholders.sample(key, ids, weights, blocks), ranges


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
