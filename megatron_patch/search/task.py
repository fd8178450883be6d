"""The search task, as the training loop sees it: the chat task, with a locator on its last stage."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_patch.config.schema import Config
from megatron_patch.models.common.stack import adopt_norms
from megatron_patch.models.source import ModelSource
from megatron_patch.runtime.groups import Groups
from megatron_patch.search.encoder import Question, SearchTaskEncoder, check_fit, check_inputs
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.locator.module import Locator
from megatron_patch.search.locator.shape import read_shape
from megatron_patch.search.loss import BOX_ACCURACY, measure, predict, term_counts, term_sums, zero_through
from megatron_patch.search.queries import PackedMask, Target
from megatron_patch.tasks.base import Losses, MicroBatch
from megatron_patch.tasks.chat.task import ChatTask, Description


@dataclass(frozen=True)
class SearchDescription(Description):
    questions: list[Question]


class SearchTask(ChatTask):
    terms = tuple(term_counts(()))
    best_by = BOX_ACCURACY
    keeps_pixels = True

    def __init__(self, source: ModelSource, config: Config) -> None:
        super().__init__(source, config)
        self.keys, self.shape = LocatorConfig.of(config), read_shape(source.location.files)
        check_fit(self.shape, config)
        if not source.lacks_inputs:
            check_inputs(self.shape, self.inputs)

    def encoder(self, training: bool) -> SearchTaskEncoder:
        return SearchTaskEncoder(self.inputs, self.config.data.seq_length, self.shape, self.keys, training)

    def micro_batch(self, batch: Any | None) -> MicroBatch:
        return self._with_questions(super().micro_batch(batch), batch.questions if batch else [])

    def dearest_micro_batch(self) -> MicroBatch:
        """Each sample also asks for a box and the largest mask, on a grid of all its visual tokens."""
        chat, side = super().dearest_micro_batch(), self.keys.mask_side
        run = chat.description.run
        target = Target(torch.full((1, 4), 0.5), PackedMask.of(np.ones((side, side), dtype=bool)))
        view = torch.arange(min(run.lengths[0], int((run.feature_rows >= 0).sum())))[None]
        if owl := self.shape.encoder_config:
            view = torch.zeros(3, owl.image_size, owl.image_size, dtype=torch.uint8)
        return self._with_questions(chat, [Question(0, 0, view, target)] * len(run.lengths) if view.numel() else [])

    def _with_questions(self, chat: MicroBatch, questions: list[Question]) -> MicroBatch:
        targets = [question.target for question in questions]
        masks = [math.prod(target.mask.size) if target.mask else 0 for target in targets]
        kept = sum(map(self.shape.kept_values, (question.view.numel() for question in questions), masks))
        description = SearchDescription(**vars(chat.description) | {"questions": questions})
        return replace(chat, description=description, counts=term_counts(targets), head_values=kept)

    def build_model(self, groups: Groups, chunk: int) -> torch.nn.Module:
        stage: Any = super().build_model(groups, chunk)
        if stage.post_process:
            stage.locator = Locator(self.shape).to(groups.device, stage.config.params_dtype)
            adopt_norms(stage.locator)
            for parameter in stage.locator.parameters():
                # Every tensor-parallel rank computes the same, but a GPU's atomic additions would let copies drift.
                parameter.average_gradients_across_tp_domain = True
        return stage

    def forward(self, model: Any, micro_batch: MicroBatch, groups: Groups) -> Tensor | Losses:
        description: SearchDescription = micro_batch.description
        share, media = self.model_inputs(micro_batch, groups)

        def finish(token_losses: Tensor, hidden: Tensor, features: Tensor) -> Losses:
            locator, questions = model.module.locator, description.questions
            targets = [question.target for question in questions]
            with_heat = [target.mask is not None for target in targets]
            predictions = predict(locator, questions, with_heat, hidden, features, description.run.feature_rows)
            zero = hidden.new_zeros((), dtype=torch.float32)
            if torch.is_grad_enabled():
                zero = zero_through(locator, predictions, hidden)
            sums = term_sums(predictions, targets, zero)
            terms = {name: getattr(self.keys, f"{name}_weight") * total for name, total in sums.items()}
            tokens = self.loss(token_losses, share)
            assert isinstance(tokens, Tensor), "a subclass of the search task may change only each label's loss"
            return Losses(tokens, terms, {} if torch.is_grad_enabled() else measure(predictions, targets))

        return model(share, media, finish, carry_features=not self.shape.encoder_config)
