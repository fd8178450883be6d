"""A locator's question: the part of the image that it shows, with the boxes and the mask that answer it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch
from PIL import Image

from megatron_patch.config.schema import Config
from megatron_patch.data.media.pixels import image_tensor
from megatron_patch.data.record import Record
from megatron_patch.inspection.chat import ChatViewer, image_figure
from megatron_patch.inspection.views import Figure, Shape
from megatron_patch.models.locate import Location
from megatron_patch.search.encoder import QuerySample, SearchTaskEncoder
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.locator.shape import TOKEN, LocatorShape
from megatron_patch.tasks.chat.samples import TokenizedSample

_MASK_COLOUR, _MASK_OPACITY = "#ff0030", 110


class SearchViewer(ChatViewer):
    split_samples = "give several questions, each a row"
    counted: ClassVar[Mapping[str, str]] = {**ChatViewer.counted, "boxes_over_limit": "boxes beyond locator.max_boxes"}

    @classmethod
    def open(cls, location: Location, config: Config, training: bool) -> Self:
        inputs = location.family.inputs(location.files, config.data)
        inputs.tokenizer.add_tokens([TOKEN])  # unless it is a locator already
        shape = LocatorShape(token_id=inputs.tokenizer.convert_tokens_to_ids(TOKEN), hidden=0)  # no head is built
        return cls(inputs, SearchTaskEncoder(inputs, config.data.seq_length, shape, LocatorConfig.of(config), training))

    def figures(self, piece: TokenizedSample, record: Record, members: Mapping[str, bytes]) -> list[Figure]:
        if not isinstance(piece, QuerySample):
            return super().figures(piece, record, members)
        query, ((_, visual),) = piece.query, piece.spans
        (question,) = self.encoder.add_pixels(piece, members).questions
        left, top, right, bottom = query.window
        crop = image_tensor(members[query.image.member], query.image.bit_depth)[:, top:bottom, left:right]
        pictures = self.pictures(visual, {query.image.member: crop})
        if mask := question.target.mask:
            opacity = Image.fromarray(mask.pixels(torch.device("cpu")).numpy() * np.uint8(_MASK_OPACITY))
            pictures[0].paste(_MASK_COLOUR, (0, 0), opacity.resize(pictures[0].size))
        figure = image_figure(visual, pictures, [Shape(box, query.name) for box in query.boxes or ()])
        notes = [figure.caption]
        if query.window != (0, 0, query.image.width, query.image.height):
            notes.append(f"the part {list(query.window)}")
        if query.boxes == ():
            notes.append("no box to find")
        return [replace(figure, caption="; ".join(notes))]
