"""What loaders and models agree on. Loader workers import this, so it must stay free of Megatron."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

IGNORED = -100  #: a target that has no loss


@dataclass(frozen=True)
class TokenRun:
    """Samples end to end with no padding, on the CPU.

    The loss is the sum of each label's weight times its cross-entropy, over the number of labels in the global batch.
    """

    lengths: list[int]  #: of each sample
    tokens: Tensor  #: [tokens]
    targets: Tensor  #: [tokens], shifted; IGNORED where there is no loss
    positions: Tensor  #: [axes, tokens], each sample's own
    feature_rows: Tensor  #: [tokens], the row of the tower's output that replaces the token, or -1
    weights: Tensor | None = None  #: float32 [tokens], of each target; None if all are 1
    #: If there are any: for each sample, its first tokens that are left out here, since the sample before it begins
    #: with the same. That one has no prefix itself. Only where `DecoderShape.shares_prefixes` allows it.
    prefixes: tuple[int, ...] = ()

    @property
    def whole_lengths(self) -> list[int]:
        return [length + prefix for length, prefix in zip_longest(self.lengths, self.prefixes, fillvalue=0)]

    def first_sample(self) -> "TokenRun":
        return self.select(slice(self.lengths[0]), self.lengths[:1])

    def select(self, own: Tensor | slice, lengths: list[int]) -> "TokenRun":
        """These tokens, as samples of these lengths."""
        per_token = self.tokens[own], self.targets[own], self.positions[:, own], self.feature_rows[own]
        return TokenRun(lengths, *per_token, None if self.weights is None else self.weights[own])


def whole_samples(lengths: list[int], prefixes: Sequence[int]) -> list[Tensor]:
    """Each one's tokens with its prefix, as indices into the run."""
    own = torch.arange(sum(lengths)).split(lengths)
    prefixes = prefixes or [0] * len(lengths)
    return [torch.cat([own[sample - 1][:prefix], own[sample]]) for sample, prefix in enumerate(prefixes)]
