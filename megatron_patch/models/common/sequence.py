"""The share of a micro-batch's tokens that a rank computes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from megatron_patch.models.common.attention import Segments, to_device
from megatron_patch.models.common.context import ContextSplit
from megatron_patch.models.common.labels import IGNORED, TokenRun
from megatron_patch.runtime.groups import Groups


@dataclass(frozen=True)
class RankShare:
    """On the device. Indices are worked out on the CPU, so that nothing here waits for the GPU."""

    run: TokenRun  #: the whole of it
    tokens: Tensor
    positions: Tensor
    extents: Tensor  #: for each token, its sample's highest position plus one
    longest: int  #: of the run's samples, without padding
    segments: Segments
    context: ContextSplit | None
    row_places: Tensor  #: this rank's rows under sequence parallelism, as indices into `run.tokens` or -1, on the CPU
    labelled: Tensor  #: indices into `tokens`
    read_rows: Tensor  #: those that this rank holds under sequence parallelism, padded to the same number on each
    labelled_among_read: Tensor  #: indices into all those ranks' `read_rows`, end to end
    labels: Tensor
    label_places: Tensor  #: the same labels as indices into `run.tokens`, on the CPU
    visual: Tensor  #: indices into `tokens`
    feature_rows: Tensor  #: one for each of `visual`
    feature_count: int  #: the rows of the tower's output for the whole run

    @cached_property
    def label_samples(self) -> Tensor:
        """For each label, the index of its sample in `run.lengths`."""
        samples = torch.repeat_interleave(torch.tensor(self.run.lengths))
        return to_device(samples[self.label_places], self.labels.device)

    @cached_property
    def label_weights(self) -> Tensor:
        if self.run.weights is None:
            return torch.ones(len(self.labels), device=self.labels.device)
        return to_device(self.run.weights[self.label_places], self.labels.device)

    def real_rows(self, fillers: Collection[int]) -> Tensor:
        """The tokens that each of `row_places` stands for: none as padding or in these samples, and two in a prefix."""
        lengths = self.run.lengths
        is_real = torch.tensor([sample not in fillers for sample in range(len(lengths))])
        by_token = is_real.long().repeat_interleave(torch.tensor(lengths))
        for sample, prefix in zip(by_token.split(lengths), self.run.prefixes[1:], strict=False):
            sample[:prefix] += 1
        return to_device(by_token[self.row_places] * (self.row_places >= 0), self.tokens.device)

    @property
    def label_order(self) -> Tensor:
        """Each label's number among the whole run's labels, on the CPU."""
        return (self.run.targets != IGNORED).cumsum(0)[self.label_places] - 1


def rank_share(run: TokenRun, groups: Groups) -> RankShare:
    layout, device, context = groups.layout, groups.device, groups.megatron.cp
    assert layout.context == 1 or not any(run.prefixes), "context-parallel ranks take only whole samples"
    chunks = 2 * layout.context if layout.context > 1 else 1
    padded = [length + -length % chunks for length in run.lengths]
    padded[-1] += -sum(padded) % (chunks * (layout.tensor if layout.sequence else 1))
    # Padding follows its sample, where causal attention hides it from every real token.
    source = torch.full((sum(padded),), -1)
    for slots, indices in zip(source.split(padded), torch.arange(len(run.tokens)).split(run.lengths), strict=True):
        slots[: len(indices)] = indices
    split = ContextSplit(padded, context, device) if layout.context > 1 else None
    if split:
        source = source[split.held[context.rank()]]
    real = source >= 0
    labelled = (real & (run.targets[source] != IGNORED)).nonzero()[:, 0]
    visual = (real & (run.feature_rows[source] >= 0)).nonzero()[:, 0]
    sharers = layout.tensor if layout.sequence else 1
    read_rows, labelled_among_read = _deal_out(labelled, len(source) // sharers, sharers)
    extents = torch.cat([(each.max() + 1).expand(each.shape[1]) for each in run.positions.split(run.lengths, dim=1)])
    return RankShare(
        run=run,
        tokens=to_device(run.tokens[source], device),
        positions=to_device(run.positions[:, source], device),
        extents=to_device(extents[source], device),
        longest=max(run.whole_lengths),
        segments=Segments(padded, device, run.prefixes),
        context=split,
        row_places=source.view(sharers, -1)[groups.megatron.tp.rank() % sharers],
        labelled=to_device(labelled, device),
        read_rows=to_device(read_rows[groups.megatron.tp.rank() % sharers], device),
        labelled_among_read=to_device(labelled_among_read, device),
        labels=to_device(run.targets[source[labelled]], device),
        label_places=source[labelled],
        visual=to_device(visual, device),
        feature_rows=to_device(run.feature_rows[source[visual]], device),
        feature_count=int(run.feature_rows.max()) + 1,
    )


def _deal_out(rows: Tensor, rows_each: int, ranks: int) -> tuple[Tensor, Tensor]:
    """[ranks, the most that any has]: each rank's own of these rising rows, padded with 0; and their places."""
    counts = torch.bincount(rows // rows_each, minlength=ranks)
    real = torch.arange(max(1, int(counts.max()))) < counts[:, None]
    dealt = torch.zeros(real.shape, dtype=torch.long).masked_scatter(real, rows % rows_each)
    return dealt, real.flatten().nonzero()[:, 0]
