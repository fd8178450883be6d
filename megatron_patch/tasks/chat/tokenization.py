"""A record to token ids, labels and the sizes of its media. No pixel is decoded here."""

import math
import random
from bisect import bisect_left

import numpy as np

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import ImageEntry, Record, Slot, Turn, VideoEntry
from megatron_patch.data.skips import Skip, describe
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.documents import split_document
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.sample import TokenizedSample
from megatron_patch.tasks.chat.template import ChatTemplate
from megatron_patch.tasks.chat.tokens import Segment, TextTokenizer


class RecordTokenizer:
    def __init__(self, inputs: ChatInputs, seq_length: int) -> None:
        self._inputs = inputs
        self._seq_length = seq_length
        self._text = TextTokenizer(inputs)
        self._template = ChatTemplate(inputs, self._text.control_tokens)

    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[TokenizedSample]:
        """One sample, or several for a long document. Raises Skip, MediaError, or UserError if the template fails."""
        entries = _media_in_order(record)
        if record.kind == "document":
            turns = (*record.turns, _draw_answer(record, rng)) if record.answers else record.turns
            return self._document(key, turns, entries)
        turns = (*record.turns, _draw_answer(record, rng)) if record.kind == "vqa" else record.turns
        if not any(turn.role == "assistant" for turn in turns):
            raise Skip("no_labels", "it has no assistant turn")
        try:
            segments = self._template.segments(turns)
        except UserError as error:
            raise UserError(
                f"Cannot train on {describe(record)}: {error}. Change the sample, or the checkpoint's template."
            ) from None
        ids, labelled = self._text.encode(segments)
        visuals, shrunk = self._inputs.plan_media(entries, room=self._seq_length - len(ids) + len(entries))
        self._check_fits(len(ids) - len(entries), sum(visual.tokens for visual in visuals))
        return [_sample(key, *self._expand(ids, labelled, visuals), shrunk)]

    def _document(
        self, key: str, turns: tuple[Turn, ...], entries: list[ImageEntry | VideoEntry]
    ) -> list[TokenizedSample]:
        inputs = self._inputs
        segments: list[Segment] = []
        for part in (part for turn in turns for part in turn.parts):
            if isinstance(part, Slot):
                block = (*inputs.media_start_ids, inputs.placeholder_ids[part.modality], *inputs.media_end_ids)
                segments += map(Segment, block)
            else:
                segments.append(Segment(part, labelled=True))
        short_ids, short_labelled = self._text.encode([*segments, Segment(inputs.end_of_document_id, labelled=True)])
        if len(short_ids) < 2:
            raise Skip("no_labels", "it is empty")

        # Each medium leaves room for the text after it, up to half a row, so that a caption stays with its image.
        before, after = len(inputs.media_start_ids), len(inputs.media_end_ids)
        places = self._placeholders(np.array(short_ids)).tolist()
        visuals, shrunk = [], False
        for entry, place, following in zip(entries, places, [*places[1:], len(short_ids) + before], strict=False):
            text = max(2, min(following - before - place - 1 - after, self._seq_length // 2))
            (visual,), smaller = inputs.plan_media([entry], room=self._seq_length - before - after - text)
            self._check_fits(before + after + 2, visual.tokens)
            visuals.append(visual)
            shrunk |= smaller

        ids, labelled, spans = self._expand(short_ids, short_labelled, visuals)
        blocks = [(first - before, first + visual.tokens + after) for first, visual in spans]
        firsts = [first for first, _ in spans]
        pieces = []
        for start, end in split_document(len(ids), blocks, self._seq_length):
            inside = spans[bisect_left(firsts, start) : bisect_left(firsts, end)]
            moved = [(first - start, visual) for first, visual in inside]
            pieces.append(_sample(key, ids[start:end], labelled[start:end], moved, shrunk and start == 0))
        return pieces

    def _check_fits(self, text_tokens: int, media_tokens: int) -> None:
        if text_tokens + media_tokens > self._seq_length:
            raise Skip(
                "too_long",
                f"it needs {text_tokens} tokens for text and {media_tokens} for media, "
                f"and data.seq_length is {self._seq_length}",
            )

    def _placeholders(self, ids: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.logical_or.reduce([ids == each for each in self._inputs.placeholder_ids.values()]))

    def _expand(
        self, ids: list[int], labelled: list[bool], visuals: list[Visual]
    ) -> tuple[np.ndarray, np.ndarray, list[tuple[int, Visual]]]:
        """Repeats each placeholder once for every token of its visual."""
        short = np.array(ids, dtype=np.int32)
        places = self._placeholders(short)
        repeats = np.ones(len(short), dtype=np.int64)
        repeats[places] = [visual.tokens for visual in visuals]
        starts = (np.cumsum(repeats) - repeats)[places].tolist()
        return short.repeat(repeats), np.array(labelled).repeat(repeats), list(zip(starts, visuals, strict=True))


def _sample(
    key: str, ids: np.ndarray, labelled: np.ndarray, spans: list[tuple[int, Visual]], shrunk: bool
) -> TokenizedSample:
    return TokenizedSample(
        __key__=key, __restore_key__=(), ids=ids, labelled=labelled, spans=spans, shrunk=shrunk, members={}
    )


def _media_in_order(record: Record) -> list[ImageEntry | VideoEntry]:
    slots = [part.modality for turn in record.turns for part in turn.parts if isinstance(part, Slot)]
    if (slots.count("image"), slots.count("video")) != (len(record.images), len(record.videos)):
        raise Skip(
            "media_mismatch",
            f"its text marks {slots.count('image')} images and {slots.count('video')} videos, "
            f"but it has {len(record.images)} and {len(record.videos)}",
        )
    if any(video.frames < 1 or (not video.container and video.frames != len(video.members)) for video in record.videos):
        raise Skip("bad_record", "a video's frame count is wrong")
    images, videos = iter(record.images), iter(record.videos)
    return [next(images) if modality == "image" else next(videos) for modality in slots]


def _draw_answer(record: Record, rng: random.Random) -> Turn:
    if not record.answers:
        raise Skip("no_labels", "it has no answer")
    weights = record.answer_weights or (1.0,) * len(record.answers)
    if len(weights) != len(record.answers) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
        raise Skip("bad_record", f"its {len(record.answers)} answers have the weights {list(weights)}")
    return Turn("assistant", (rng.choices(record.answers, weights)[0],))
