"""The preference task, as the training loop sees it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region as sum_over
from torch import Tensor

from megatron_patch.config.schema import Config
from megatron_patch.models.common.attention import to_device
from megatron_patch.models.common.labels import IGNORED, TokenRun
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.models.source import ModelSource
from megatron_patch.preference.encoder import PairEncoder
from megatron_patch.preference.keys import PreferenceKeys
from megatron_patch.preference.losses import Answers, PairLoss, counts
from megatron_patch.runtime.groups import Groups
from megatron_patch.tasks.base import Losses, MicroBatch
from megatron_patch.tasks.chat.task import ChatTask, Description, frame_grids


@dataclass(frozen=True)
class PairDescription(Description):
    answers: Tensor  #: [pairs, 2]: the chosen and the rejected one's number among the run's samples
    lengths: Tensor  #: [pairs, 2]: their labels
    margins: Tensor  #: [pairs]


class PreferenceTask(ChatTask):
    keeps_pixels = True

    def __init__(self, source: ModelSource, config: Config) -> None:
        super().__init__(source, config)
        self.keys = PreferenceKeys.of(config)
        self.pair_loss = PairLoss(self.keys)
        self.terms, self.has_reference = self.pair_loss.terms, self.keys.has_reference
        self.untrained_loss = self.pair_loss.at_a_tie

    @property
    def shares_prompts(self) -> bool:
        decoder = self.source.architecture.decoder
        return self.config.parallel.context == 1 and decoder.shares_prefixes(self.config.data.seq_length)

    def encoder(self, training: bool) -> PairEncoder:
        return PairEncoder(self.inputs, self.config.data.seq_length, self.keys, augment=training)

    def micro_batch(self, batch: Any | None) -> MicroBatch:
        if batch is None:
            return self._with_pairs(super().micro_batch(None), [], [])
        answers = [sample for sample, owner in enumerate(batch.owners()) if owner >= 0]
        if self.shares_prompts:
            batch = replace(batch, run=without_repeated_prompts(batch.run, answers[1::2]))
        return self._with_pairs(super().micro_batch(batch), answers, batch.margins)

    def dearest_micro_batch(self) -> MicroBatch:
        """Chat's, and for each of its samples a rejected one that differs only in its last token."""
        chat, length = super().dearest_micro_batch(), self.config.data.seq_length
        run, own = chat.description.run, 1 if self.shares_prompts else length
        samples = torch.arange(len(run.tokens)).view(-1, length)
        run = run.select(torch.cat([samples, samples[:, -own:]], dim=1).flatten(), [length, own] * len(samples))
        run.targets.view(len(samples), -1)[:, length:-1] = IGNORED
        run = replace(run, prefixes=(0, length - own) * len(samples))
        micro_batch = self.described(replace(chat.description, run=run), chat.pixels)
        return self._with_pairs(micro_batch, list(range(len(run.lengths))), [0.0] * len(samples))

    def _with_pairs(self, chat: MicroBatch, samples: list[int], margins: list[float]) -> MicroBatch:
        run, answers = chat.description.run, torch.tensor(samples, dtype=torch.long).view(-1, 2)
        lengths = torch.stack([each.sum() for each in (run.targets != IGNORED).split(run.lengths)])[answers]
        own = {"answers": answers, "lengths": lengths, "margins": torch.tensor(margins, dtype=torch.float64)}
        return replace(
            chat,
            description=PairDescription(**vars(chat.description) | own),
            samples=len(answers),
            flops=chat.flops + (self._reference_flops(chat) if self.has_reference else 0),
            counts=counts(lengths),
            prefixed=sum(run.prefixes),
        )

    def _reference_flops(self, chat: MicroBatch) -> float:
        architecture, description = self.source.architecture, chat.description
        frames = [] if self.reuses_features else [grid for grids in description.grids.values() for grid in grids]
        # That counts a forward pass and a backward pass of the same cost.
        return architecture.training_flops(description.run.lengths, chat.labelled, frames, False, adapted=True) / 2

    def cost(self, sample: Any) -> float:
        lengths = [sample.chosen.length, sample.rejected.length - sample.shared * self.shares_prompts]
        return self.estimate(lengths, sample.labels, frame_grids(sample.visuals))

    def reference_forward(self, model: torch.nn.Module, micro_batch: MicroBatch, groups: Groups) -> Tensor:
        share, media = self.model_inputs(micro_batch, groups)
        output = model(share, media)
        return _log_probabilities(output, share, micro_batch.description, groups) if output.ndim == 1 else output

    def forward(self, model: torch.nn.Module, micro_batch: MicroBatch, groups: Groups) -> Tensor | Losses:
        description: PairDescription = micro_batch.description
        share, media = self.model_inputs(micro_batch, groups)
        output = model(share, media)
        if output.ndim > 1:
            return output
        logps, pairs = _log_probabilities(output, share, description, groups), len(description.answers)
        assert (micro_batch.reference is not None) == self.has_reference or not pairs
        lengths, margins = (to_device(each, groups.device) for each in (description.lengths, description.margins))
        answers = Answers(logps, micro_batch.reference, lengths, margins)
        sums = self.pair_loss.sums(answers)
        if groups.megatron.cp.rank() > 0:  # each needs the whole term's gradient, but its value counts once
            sums = {name: total - total.detach() for name, total in sums.items()}
        return Losses(
            tokens=output * 0,
            terms={name: total.float() for name, total in sums.items()},
            measures={name: (total, pairs) for name, total in self.pair_loss.measures(answers).items()},
            of_pieces=self.pair_loss.of_pairs(answers),
        )


def _log_probabilities(losses: Tensor, share: RankShare, description: PairDescription, groups: Groups) -> Tensor:
    """[pairs, 2]. In fp64, where neither the order of a GPU's additions nor the reference's cancelling shows."""
    losses = losses.double()
    own = losses.new_zeros(len(share.run.lengths)).index_add(0, share.label_samples, losses)
    whole = sum_over(own, groups.megatron.cp)  # its backward pass is the identity
    return -whole[to_device(description.answers, groups.device)]


def without_repeated_prompts(run: TokenRun, rejected: list[int]) -> TokenRun:
    """Each of these samples loses the tokens that it begins with as the one before it does, up to the first target."""
    own, prefixes = list(torch.arange(len(run.tokens)).split(run.lengths)), [0] * len(run.lengths)
    inputs = torch.cat([run.tokens[None], run.feature_rows[None], run.positions])
    for sample in rejected:
        both = min(run.lengths[sample - 1 : sample + 1])
        one, other = own[sample - 1][:both], own[sample][:both]
        differs = (inputs[:, one] != inputs[:, other]).any(dim=0)
        predicts = (run.targets[one] != IGNORED) | (run.targets[other] != IGNORED)
        prefixes[sample] = int((differs | predicts).nonzero()[0])
        own[sample] = own[sample][prefixes[sample] :]
    return replace(run.select(torch.cat(own), list(map(len, own))), prefixes=tuple(prefixes))
