"""The search task, as the training loop sees it: the chat task, with a locator on its last stage."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatron_patch.config.schema import Config
from megatron_patch.models.source import ModelSource
from megatron_patch.runtime.groups import Groups
from megatron_patch.search.encoder import Question, SearchTaskEncoder, check_fit
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.locator.module import Locator
from megatron_patch.search.locator.shape import read_shape
from megatron_patch.search.loss import BOX_ACCURACY, measure, predict, term_counts, term_sums, zero_through
from megatron_patch.tasks.base import Losses, MicroBatch
from megatron_patch.tasks.chat.task import ChatTask, Description


@dataclass(frozen=True)
class SearchDescription(Description):
    questions: list[Question]


class SearchTask(ChatTask):
    terms = tuple(term_counts(()))
    best_by = BOX_ACCURACY

    def __init__(self, source: ModelSource, config: Config) -> None:
        super().__init__(source, config)
        self.keys, self.shape = LocatorConfig.of(config), read_shape(source.location.files)
        check_fit(self.shape, self.inputs, config)

    def encoder(self, training: bool) -> SearchTaskEncoder:
        return SearchTaskEncoder(self.inputs, self.config.data.seq_length, self.shape, self.keys, training)

    def micro_batch(self, batch: Any | None) -> MicroBatch:
        chat = super().micro_batch(batch)
        questions = batch.questions if batch else []
        description = SearchDescription(**vars(chat.description), questions=questions)
        return replace(chat, description=description, counts=term_counts([each.target for each in questions]))

    def build_model(self, groups: Groups, chunk: int) -> torch.nn.Module:
        stage: Any = super().build_model(groups, chunk)
        if stage.post_process:
            stage.locator = Locator(self.shape).to(groups.device, stage.config.params_dtype)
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
