"""A record to token ids, labels and the sizes of its media. No pixel is decoded here."""

import math
import random
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from megatron_patch.data.media.visual import Visual
from megatron_patch.data.record import Box, ImageEntry, Point, Record, Slot, Turn, VideoEntry
from megatron_patch.data.skips import Skip, describe
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.documents import DocumentTokenizer
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.placeholders import Block, Placeholders, too_long
from megatron_patch.tasks.chat.sample import TokenizedSample
from megatron_patch.tasks.chat.template import ChatTemplate
from megatron_patch.tasks.chat.tokens import Segment, TextTokenizer

#: A text is counted this far beyond a row, so that the message can say how long a row would have to be.
_COUNTED_BEYOND = 2**15


class RecordTokenizer:
    def __init__(self, inputs: ChatInputs, seq_length: int, augment: bool = True) -> None:
        self._inputs = inputs
        self._seq_length = seq_length
        self._augment = augment
        self._text = TextTokenizer(inputs)
        self._template = ChatTemplate(inputs, self._text.control_tokens)
        self._placeholders = Placeholders(inputs, self._text.control_tokens)
        self._documents = DocumentTokenizer(inputs, self._text, self._placeholders)

    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[TokenizedSample]:
        """One sample, or several for a long document. Raises Skip, MediaError, or UserError if the template fails."""
        entries = _media_in_order(record)
        drawn = record.kind == "vqa" or (record.kind == "document" and record.answers)
        turns = (*record.turns, _draw_answer(record, rng)) if drawn else record.turns
        plans = partial(self._inputs.media_plans, settings=record.settings, rng=rng if self._augment else None)
        if record.kind == "document":
            return self._documents.rows(key, turns, entries, plans, self._seq_length)
        return [self._conversation(key, replace(record, turns=turns), plans(entries), self._seq_length, prompt=False)]

    def prompt(self, key: str, record: Record, reserve: int = 0) -> TokenizedSample:
        """What a model is given to write the record's last answer, or to go on with its document. Nothing is drawn.

        It leaves `reserve` tokens of a row free.
        """
        entries = _media_in_order(record)
        room = self._seq_length - reserve
        plans = partial(self._inputs.media_plans, settings=record.settings)
        if record.kind == "document":
            piece = self._documents.opening(key, record.turns, entries, plans, room)
        else:
            turns = record.turns[:-1] if record.turns and record.turns[-1].role == "assistant" else record.turns
            given = entries[: sum(isinstance(part, Slot) for turn in turns for part in turn.parts)]
            piece = self._conversation(key, replace(record, turns=turns), plans(given), room, prompt=True)
        piece.labelled[:] = False
        return piece

    def generation_prompt(self) -> str:
        return self._template.generation_prompt if self._inputs.chat_template else ""

    def stop_ids(self) -> tuple[int, ...]:
        inputs = self._inputs
        ids = [self._template.end_of_turn_id()] if inputs.chat_template else []
        ids += [inputs.end_of_document_id, inputs.tokenizer.eos_token_id]
        return tuple(each for each in dict.fromkeys(ids) if each is not None)

    def _conversation(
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
                encoded, (ids, labelled) = segments, self._text.encode(segments, enough=enough)
            text_tokens = len(ids) - sum(block.runs for block in blocks)
            media_tokens = sum(visual.tokens for visual in visuals)
            if text_tokens + media_tokens <= room:
                piece = self._placeholders.sample(key, ids, labelled, blocks)
                piece.shrunk = visuals != wanted
                piece.counts = {name: count for name, count in counts.items() if count}
                return piece
        raise too_long(text_tokens + self._seq_length - room, media_tokens, self._seq_length, len(ids) > enough)

    def _segments(self, record: Record, blocks: list[Block], prompt: bool) -> tuple[list[Segment], dict[str, int]]:
        images = [block.visual for block in blocks if block.visual.modality == "image"]
        _check_shapes(record, len(images))
        write = self._inputs.grounding.write
        turns = self._inputs.arrange([replace(turn, parts=write(turn.parts, images)) for turn in record.turns])
        dropped = len(record.turns) - len(turns)
        if not prompt and not any(turn.role == "assistant" for turn in turns):
            raise Skip("no_labels", f"it has no assistant turn{' after a question' if dropped else ''}")
        if not turns:
            raise Skip("bad_record", "it has no question")
        try:
            segments, stripped = self._template.segments(turns, [block.segments for block in blocks], prompt)
        except UserError as error:
            raise UserError(
                f"Cannot {'answer' if prompt else 'train on'} {describe(record)}: {error}. "
                "Change the sample, or the checkpoint's template."
            ) from None
        return segments, {"stripped_reasoning": stripped, "dropped_turns": dropped}


def _check_shapes(record: Record, images: int) -> None:
    shapes = (part for turn in record.turns for part in turn.parts if isinstance(part, Box | Point))
    if not all(0 <= shape.image < images for shape in shapes):
        raise Skip("bad_record", "a box or point lies on an image that it does not have")


def _media_in_order(record: Record) -> list[ImageEntry | VideoEntry]:
    if record.kind == "regions":
        raise Skip("wrong_kind", "it holds regions, and no conversation")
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
