"""Giving transformers our choice of experts where it is a near tie.

Rounding may settle such a tie either way, and the token's output then differs by far more than any tolerance.
"""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatron_patch.models.common.experts import Router
from megatron_patch.models.common.labels import whole_samples
from megatron_patch.models.common.sequence import RankShare
from megatron_patch.runtime.groups import Groups, from_all_ranks
from megatron_patch.tasks.chat.samples import FlatBatch

#: The widest gap between two experts' logits that counts as a tie, over the token's largest logit.
NEAR_TIE = {"fp32": 2e-3, "bf16": 0.1}

type Place = tuple[int, int]  #: a micro-batch's number in the global batch, and a layer's


@dataclass(frozen=True)
class Flips:
    choices: int  #: one for each token and layer
    ties: int  #: those that differ, but only by rounding
    others: int  #: those that differ by more. Each side keeps its own

    def __str__(self) -> str:
        line = f"Of {self.choices:,} choices of experts, {self.ties:,} flipped in rounding"
        line += ", and transformers was given ours." if self.ties else "."
        return line + (f" {self.others:,} more differ, and are no near ties." if self.others else "")


class OurChoices:
    """Records what this rank's routers choose in the last run of micro-batches."""

    def __init__(self, stages: list[Any], numbers: dict[int, int]) -> None:
        """`numbers` has each micro-batch's, by the `id` of its run of tokens."""
        self._numbers = numbers
        self._rows: dict[Place, tuple[Tensor, Tensor]] = {}  #: their places among the tokens, and their experts
        self._whole: dict[int, Tensor] = {}  #: each one's `whole_samples`
        for stage in stages:
            started: list[tuple[RankShare, set[Router]]] = []  # each with the routers that have seen it
            stage.register_forward_pre_hook(lambda _, arguments, own=started: own.append((arguments[0], set())))
            for router in (module for module in stage.modules() if isinstance(module, Router)):
                router.register_forward_hook(partial(self._note, started))

    def _note(self, started: list[Any], router: Router, _: Any, result: tuple[Tensor, Tensor]) -> None:
        share, seen = started[-1]
        number, tokens = self._numbers.get(id(share.run)), share.row_places
        if number is None or router in seen:
            return  # a blank, or a recomputation
        seen.add(router)
        self._whole[number] = torch.cat(whole_samples(share.run.lengths, share.run.prefixes))
        experts = result[1].nonzero()[:, 1].view(-1, router.topk).cpu()
        self._rows[number, router.layer_number - 1] = tokens[tokens >= 0], experts[tokens >= 0]

    def of_all_ranks(self, groups: Groups) -> dict[Place, Tensor]:
        """[the tokens of the micro-batch's whole samples, experts per token], in rising order."""
        choices: dict[Place, Tensor] = {}
        whole: dict[int, Tensor] = {}
        for rows, its_whole in from_all_ranks(groups.everyone, (self._rows, self._whole)):
            whole |= its_whole
            for place, (tokens, experts) in rows.items():
                if place not in choices:
                    choices[place] = experts.new_zeros(len(whole[place[0]]), experts.shape[1])
                choices[place][tokens] = experts
        return {place: experts[whole[place[0]]] for place, experts in choices.items()}


@dataclass
class SharedChoices:
    """For one run of transformers' model over the micro-batches."""

    ours: dict[Place, Tensor]
    near_tie: float
    _counts: dict[Place, tuple[int, int, int]] = field(default_factory=dict)
    _hooks: list[Any] = field(default_factory=list)

    @property
    def flips(self) -> Flips:
        return Flips(*map(sum, zip(*self._counts.values(), strict=True)))

    def give_to(self, model: Any, number: int, batch: FlatBatch) -> None:
        """Those of one micro-batch, until the next call."""
        lengths = torch.tensor([sum(row) for row in batch.sample_lengths])
        real_rows = (torch.arange(int(lengths.max())) < lengths[:, None]).flatten().nonzero()[:, 0]
        while self._hooks:
            self._hooks.pop().remove()
        for name, module in model.named_modules():
            if found := re.search(r"\.layers\.(\d+)\.mlp\.gate$", name):
                hook = partial(self._settle_ties, (number, int(found[1])), real_rows)
                self._hooks.append(module.register_forward_hook(hook))

    def _settle_ties(self, place: Place, real_rows: Tensor, router: Any, _: Any, result: Any) -> tuple[Tensor, ...]:
        logits, weights, theirs = result  # each has the padded rows end to end
        ours = theirs.index_copy(0, real_rows.to(theirs.device), self.ours[place].to(theirs.device))
        differs = (ours.sort().values != theirs.sort().values).any(dim=1)
        scores = logits.detach().float()
        gap = scores.scatter(1, ours, -torch.inf).amax(dim=1) - scores.gather(1, ours).amin(dim=1)
        is_tie = differs & (gap <= self.near_tie * scores.abs().amax(dim=1))
        self._counts[place] = len(real_rows), int(is_tie.sum()), int((differs & ~is_tie).sum())
        taken = logits.softmax(dim=1, dtype=torch.float32).gather(1, ours)
        if getattr(router, "norm_topk_prob", True):
            taken = taken / taken.sum(dim=1, keepdim=True)
        return logits, taken.to(weights.dtype).where(is_tie[:, None], weights), ours.where(is_tie[:, None], theirs)
