"""The losses of pairs, from their answers' log-probabilities. Tensors are [pairs, 2], with the chosen answer first.

For an answer, L is the sum of its tokens' log-probabilities, n their number, a = L / n, and r = L less the
reference's L. The suffixes c and j stand for chosen and rejected, m is the row's `margin`, and f(x) = -log sigmoid(x).

    dpo    f(beta (rc - rj) - m)
    hinge  max(0, 1 - (beta (rc - rj) - m))
    ipo    (rc / nc - rj / nj - 1 / (2 beta)) ** 2
    mpo    w1 dpo + w2 (f(beta rc) + f(-beta rj)), and w3 times the mean of -log p over the batch's chosen tokens
    simpo  f(beta (ac - aj) - gamma - m)
    orpo   -ac + beta f(o(ac) - o(aj)), with the log odds o(a) = a - log(1 - exp(a))

Each is a mean over the global batch. A reward is beta r, or without a reference beta a.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_patch.preference.keys import PreferenceKeys

PAIRS, CHOSEN_TOKENS = "pairs", "chosen_tokens"  #: the terms, each named after what it is a mean over
_SUREST = -1e-7  #: a mean log-probability of 0 would have infinite odds
_ROUNDING = 1e-6  #: a smaller lead is a tie: a pass without gradients may round otherwise than one with them


@dataclass(frozen=True)
class Answers:
    logps: Tensor
    reference: Tensor | None  #: the reference's `logps`
    lengths: Tensor  #: in labels
    margins: Tensor  #: [pairs]


class PairLoss:
    def __init__(self, keys: PreferenceKeys) -> None:
        self.name = keys.loss
        self.beta = keys.beta or (2.0 if keys.loss == "simpo" else 0.1)
        self.gamma = 1.0 if keys.gamma is None else keys.gamma
        self.mpo_weights = keys.mpo_weights or [0.8, 0.2, 1.0]
        self.terms = (PAIRS, CHOSEN_TOKENS) if keys.loss == "mpo" else (PAIRS,)

    @property
    def at_a_tie(self) -> float:
        """The loss of a pair of sure answers with equal rewards."""
        logps, ones = torch.zeros(1, 2), torch.ones(1, 2)
        return float(self.of_pairs(Answers(logps, logps, ones, torch.zeros(1))))

    def rewards(self, answers: Answers) -> Tensor:
        if answers.reference is None:
            return self.beta * answers.logps / answers.lengths
        return self.beta * (answers.logps - answers.reference)

    def of_pairs(self, answers: Answers) -> Tensor:
        """[pairs]"""
        rewards = self.rewards(answers)
        lead = _lead(rewards) - answers.margins
        match self.name:
            case "dpo":
                return F.softplus(-lead)
            case "hinge":
                return F.relu(1 - lead)
            case "ipo":
                return ((_lead(rewards / answers.lengths) - 0.5) / self.beta) ** 2
            case "mpo":
                of_each = F.softplus(-rewards[:, 0]) + F.softplus(rewards[:, 1])
                return self.mpo_weights[0] * F.softplus(-lead) + self.mpo_weights[1] * of_each
            case "simpo":
                return F.softplus(self.gamma - lead)
            case "orpo":
                means = answers.logps / answers.lengths
                log_odds = means - torch.log(-torch.expm1(means.clamp(max=_SUREST)))
                return self.beta * F.softplus(-_lead(log_odds)) - means[:, 0]

    def sums(self, answers: Answers) -> dict[str, Tensor]:
        """Of each term, to be divided by its count over the global batch."""
        sums = {PAIRS: self.of_pairs(answers).sum(), CHOSEN_TOKENS: -self.mpo_weights[2] * answers.logps[:, 0].sum()}
        return {name: sums[name] for name in self.terms}

    def measures(self, answers: Answers) -> dict[str, Tensor]:
        """Summed over the pairs."""
        rewards, logps = self.rewards(answers).detach(), answers.logps.detach()
        of_pairs = {
            "reward_chosen": rewards[:, 0],
            "reward_rejected": rewards[:, 1],
            "reward_margin": _lead(rewards),
            "pair_accuracy": _wins(rewards),
            "logp_chosen": logps[:, 0],
            "logp_rejected": logps[:, 1],
            "chosen_likelier": _wins(logps),
        }
        if answers.reference is not None:
            of_pairs["chosen_likelier_at_start"] = _wins(answers.reference)
        return {name: values.sum() for name, values in of_pairs.items()}


def counts(lengths: Tensor) -> dict[str, int]:
    """Each term's denominator."""
    return {PAIRS: len(lengths), CHOSEN_TOKENS: int(lengths[:, 0].sum())}


def _wins(values: Tensor) -> Tensor:
    """A tie counts half, so that a run begins at the accuracy of a guess."""
    return (1 + F.hardshrink(_lead(values), _ROUNDING).sign()) / 2


def _lead(values: Tensor) -> Tensor:
    return values[:, 0] - values[:, 1]
