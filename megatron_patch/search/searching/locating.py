"""A trained locator, as the search calls it."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from megatron_patch.config.data import DataConfig
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError
from megatron_patch.inference.chat_model import ChatModel, data_settings, question_about
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.conversion import huggingface_tensors
from megatron_patch.models.source import ModelSource
from megatron_patch.models.start import open_model
from megatron_patch.search.encoder import SearchTaskEncoder, check_inputs
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.locator.assembly import NAME
from megatron_patch.search.locator.module import Locator, Prediction, resize_heat
from megatron_patch.search.locator.shape import read_shape
from megatron_patch.search.loss import corners, predict
from megatron_patch.search.queries import Query


@dataclass(frozen=True)
class Located:
    boxes: np.ndarray  #: [cells, 4]: x, y, width and height in the image's pixels, the most confident first
    confidences: np.ndarray  #: [cells]
    heat: np.ndarray  #: [height, width]: logits, with negative ones raised to 0


class LocatorModel:
    def __init__(self, source: ModelSource, dtype: torch.dtype, device: torch.device, data: DataConfig) -> None:
        shape = read_shape(source.location.files)
        self.chat = ChatModel(source, dtype, device, data)
        check_inputs(shape, self.chat.inputs)
        self._encoder = SearchTaskEncoder(self.chat.inputs, data.seq_length, shape, LocatorConfig(), training=False)
        self.locator = Locator(shape).to(device, dtype).eval()
        rules = [rule for rule in source.mapping.rules if rule.key.startswith(f"{NAME}.")]
        tensors = huggingface_tensors(source, rules=rules)
        self.locator.load_state_dict({name.removeprefix(f"{NAME}."): tensor for name, tensor in tensors})

    @torch.inference_mode()
    def locate(self, image: Image.Image, name: str) -> Located:
        """One forward pass, with the answer given. So it cannot fail to say `[LOC]`."""
        prediction = self._predict(image, name)
        assert prediction.heat is not None
        confidences, order = prediction.logits.sigmoid().sort(descending=True, stable=True)
        boxes = corners(prediction.boxes[order]).clamp(0, 1).cpu() * torch.tensor(image.size * 2)
        boxes[:, 2:] -= boxes[:, :2]
        heat = resize_heat(prediction.heat, (image.height, image.width)).clamp_(min=0)
        return Located(boxes.numpy(), confidences.cpu().numpy(), heat.cpu().numpy())

    def ask(self, image: Image.Image, question: str) -> str:
        return self.chat.ask([image], question)

    def _predict(self, image: Image.Image, name: str) -> Prediction:
        record, members = question_about([image], ())
        (entry,) = record.images  # a very thin strip is stretched, which changes no share of its width or height
        query = Query(name, entry, (0, 0, entry.width, entry.height), boxes=None, masks=None)
        try:
            piece = self._encoder.tokenize_query(name, record, query, random.Random(0))
        except Skip as skip:
            raise UserError(f"The locator cannot take this name: {skip}.") from None
        sample = self._encoder.add_pixels(piece, members)
        body = self.chat.model.model
        given: dict[str, Any] = {}  # to the decoder: its embeddings hold the tower's features
        with body.get_decoder().register_forward_pre_hook(lambda _, __, keys: given.update(keys), with_kwargs=True):
            hidden = body(**self.chat.arguments([sample]), use_cache=False).last_hidden_state[0]
        features = given["inputs_embeds"][0]
        return predict(self.locator, sample.questions, [True], hidden, features, torch.arange(len(hidden)))[0]


def load_locator(path: str, dtype: torch.dtype, device: torch.device) -> LocatorModel:
    """From an export, a checkpoint or a run folder."""
    source = as_exported(open_model(path))
    return LocatorModel(source, dtype, device, data_settings(source))
