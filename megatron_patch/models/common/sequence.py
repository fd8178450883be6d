"""A micro-batch as one flat run of tokens, and the share of it that a rank computes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_patch.models.common.attention import Segments, context_chunks, to_device
from megatron_patch.models.common.labels import IGNORED
from megatron_patch.runtime.groups import Groups


@dataclass(frozen=True)
class TokenRun:
    """Samples end to end with no padding, on the CPU."""

    lengths: list[int]
    tokens: Tensor  #: [tokens]
    targets: Tensor  #: [tokens], shifted; IGNORED where there is no loss
    positions: Tensor  #: [axes, tokens], each sample's own
    feature_rows: Tensor  #: [tokens], the row of the tower's output that replaces the token, or -1


@dataclass(frozen=True)
class RankShare:
    """On the device. Indices are worked out on the CPU, so that nothing here waits for the GPU."""

    tokens: Tensor
    positions: Tensor
    extents: Tensor  #: for each token, its sample's highest position plus one
    longest: int  #: of the run's samples, without padding
    segments: Segments
    context_group: Any
    labelled: Tensor  #: indices into `tokens`
    labels: Tensor
    label_order: Tensor  #: each label's number among the whole run's labels, on the CPU
    visual: Tensor  #: indices into `tokens`
    feature_rows: Tensor  #: one for each of `visual`
    feature_count: int  #: the rows of the tower's output for the whole run


def rank_share(run: TokenRun, groups: Groups) -> RankShare:
    layout, device, context = groups.layout, groups.device, groups.megatron.cp
    chunks = 2 * layout.context if layout.context > 1 else 1
    padded = [length + -length % chunks for length in run.lengths]
    padded[-1] += -sum(padded) % (chunks * (layout.tensor if layout.sequence else 1))
    # Padding follows its sample, where causal attention hides it from every real token.
    source = torch.full((sum(padded),), -1)
    for slots, indices in zip(source.split(padded), torch.arange(len(run.tokens)).split(run.lengths), strict=True):
        slots[: len(indices)] = indices
    order = None
    if layout.context > 1:
        samples = [slots.view(chunks, -1) for slots in torch.arange(len(source)).split(padded)]
        held = [
            torch.cat([sample[list(context_chunks(rank, layout.context))].flatten() for sample in samples])
            for rank in range(layout.context)
        ]
        source, order = source[held[context.rank()]], torch.cat(held).argsort()
    real = source >= 0
    labelled = (real & (run.targets[source] != IGNORED)).nonzero()[:, 0]
    visual = (real & (run.feature_rows[source] >= 0)).nonzero()[:, 0]
    extents = torch.cat([(each.max() + 1).expand(each.shape[1]) for each in run.positions.split(run.lengths, dim=1)])
    return RankShare(
        tokens=to_device(run.tokens[source], device),
        positions=to_device(run.positions[:, source], device),
        extents=to_device(extents[source], device),
        longest=max(run.lengths),
        segments=Segments(padded, device, order),
        context_group=context if layout.context > 1 else None,
        labelled=to_device(labelled, device),
        labels=to_device(run.targets[source[labelled]], device),
        label_order=(run.targets != IGNORED).cumsum(0)[source[labelled]] - 1,
        visual=to_device(visual, device),
        feature_rows=to_device(run.feature_rows[source[visual]], device),
        feature_count=int(run.feature_rows.max()) + 1,
    )
