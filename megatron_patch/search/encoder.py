"""The search task's encoder: the chat task's, with a target beside each question about a region."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from megatron.energon import edataclass, stateless
from torchvision.transforms.v2.functional import InterpolationMode, resize

from megatron_patch.config.schema import Config
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.media.pixels import Member, image_tensor
from megatron_patch.data.record import ImageEntry, Record, Settings, Slot, Turn
from megatron_patch.errors import UserError
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.locator.shape import FILE, SIZE_KEYS, TOKEN, LocatorShape, as_stored
from megatron_patch.search.queries import Query, Target, build_target, token_grid, training_queries, validation_queries
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.samples import EncodedSample, FlatBatch, TokenizedSample

QUESTION = "Please locate the {name} in this image."
ANSWER = f"Sure, {TOKEN}."


def locate_record(name: str, image: ImageEntry, settings: Settings, origin: tuple[str, str, int]) -> Record:
    """`origin` is the id, source and row that messages give."""
    question = Turn("user", (Slot("image"), QUESTION.format(name=name.lower())))
    return Record(*origin, "chat", (question, Turn("assistant", (ANSWER,))), (image,), settings=settings)


_decoded = lru_cache(maxsize=4)(image_tensor)  # an image's questions follow each other


@dataclass(frozen=True)
class Question:
    """Indices count tokens from the start of its sample, or of the row or micro-batch that the sample has joined."""

    state: int  #: the token before `[LOC]`, whose hidden state predicts it
    image_start: int
    view: torch.Tensor  #: int64 [rows, columns] of tokens after `image_start`, or OWL-ViT's uint8 [3, side, side]
    target: Target

    def moved(self, tokens: int) -> "Question":
        return replace(self, state=self.state + tokens, image_start=self.image_start + tokens)


@edataclass
class QuerySample(TokenizedSample):
    query: Query


@edataclass
class SearchSample(EncodedSample):
    questions: list[Question]


@dataclass(kw_only=True)
class SearchBatch(FlatBatch):
    questions: list[Question]  #: their indices run on from row to row


class SearchTaskEncoder(ChatTaskEncoder):
    def __init__(
        self, inputs: ChatInputs, seq_length: int, shape: LocatorShape, config: LocatorConfig, training: bool
    ) -> None:
        super().__init__(inputs, seq_length, augment=training)
        self._shape, self._config = shape, config
        self._queries = training_queries if training else validation_queries

    def tokenize(self, key: str, record: Record, rng: random.Random) -> list[TokenizedSample]:
        if record.kind != "regions":
            return super().tokenize(key, record, rng)
        return [self.tokenize_query(key, record, query, rng) for query in self._queries(record, self._config, rng)]

    def tokenize_query(self, key: str, record: Record, query: Query, rng: random.Random) -> QuerySample:
        left, top, right, bottom = query.window
        shown = replace(query.image, width=right - left, height=bottom - top)
        exchange = locate_record(query.name, shown, record.settings, (record.id, record.source, record.row))
        (piece,) = super().tokenize(key, exchange, rng)
        counts = piece.counts | ({"boxes_over_limit": query.boxes_left_out} if query.boxes_left_out else {})
        return QuerySample(**_fields(piece) | {"counts": counts}, query=query)

    def add_pixels(self, piece: TokenizedSample, members: Mapping[str, Member]) -> SearchSample:
        if not isinstance(piece, QuerySample):
            return SearchSample(**_fields(super().add_pixels(piece, members)), questions=[])
        crop = _crop(piece.query, members)
        sample = super().add_pixels(piece, {piece.query.image.member: crop})
        ((image_start, visual),) = piece.spans
        if owl := self._shape.encoder_config:
            view = resize(crop, [owl.image_size] * 2, InterpolationMode.BICUBIC, antialias=True).contiguous()
        else:
            places = np.flatnonzero(piece.ids == self._inputs.placeholder_ids["image"])  # text may part the tiles
            view = torch.from_numpy(places - image_start)[token_grid(visual, self._shape.by_columns)]
        state = int(np.flatnonzero(sample.target == self._shape.token_id)[-1])
        question = Question(state, image_start, view, build_target(piece.query, self._config.mask_side))
        return SearchSample(**_fields(sample), questions=[question])

    @stateless
    def pack_selected_samples(self, samples: list[Any]) -> SearchSample:
        return SearchSample(**_fields(super().pack_selected_samples(samples)), questions=_joined(samples))

    def collate(self, samples: list[Any]) -> SearchBatch:
        return SearchBatch(**_fields(super().collate(samples)), questions=_joined(samples))


def _crop(query: Query, members: Mapping[str, Member]) -> torch.Tensor:
    image = query.image
    if (member := members.get(image.member)) is None:
        raise MediaError("is missing from its shard", image.member)
    pixels = member if isinstance(member, torch.Tensor) else _decoded(bytes(member), image.bit_depth)
    if pixels.shape[1:] != (image.height, image.width):
        raise MediaError("has another size than its record says", image.member)
    left, top, right, bottom = query.window
    return pixels[:, top:bottom, left:right]


def _joined(samples: list[SearchSample]) -> list[Question]:
    questions, start = [], 0
    for sample in samples:
        questions += [question.moved(start) for question in sample.questions]
        start += len(sample.text)
    return questions


def _fields(sample: Any) -> dict[str, Any]:
    return {field.name: getattr(sample, field.name) for field in fields(sample)}


def check_fit(shape: LocatorShape, config: Config) -> None:
    if config.parallel.context > 1:
        raise UserError(
            "The search task has no context parallelism, since its samples are short. Set parallel.context=1."
        )
    for key in SIZE_KEYS:
        value = getattr(LocatorConfig.of(config), key)
        if value is not None and getattr(shape, key) not in (value, as_stored(value)):
            raise UserError(
                f"locator.{key}={value}, but this model's locator was built with {getattr(shape, key)}. "
                "Remove the key, or start from a model that has no locator."
            )


def check_inputs(shape: LocatorShape, inputs: ChatInputs) -> None:
    if (token_id := inputs.tokenizer.get_added_vocab().get(TOKEN)) != shape.token_id:
        raise UserError(
            f"{FILE} gives {TOKEN} the id {shape.token_id}, but the tokenizer gives it {token_id}. "
            "Use the tokenizer files that were saved with this locator."
        )
    (wide,) = next(inputs.media_plans([ImageEntry("image", width=200, height=100)], Settings(augment=False)))
    if wide.padded and not shape.encoder_config:
        raise UserError("The locator's grid must cover just the image, without padding. Set data.pad_to_square=false.")
