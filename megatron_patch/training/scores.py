"""Each sample's own loss. It is added up on the device, and read once after all micro-batches."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from megatron_patch.data.origins import SampleOrigin
from megatron_patch.models.common.attention import to_device
from megatron_patch.models.common.decoder import Scored
from megatron_patch.tasks.base import MicroBatch


@dataclass(frozen=True)
class SampleScore:
    origin: SampleOrigin
    summed_loss: float  #: of its labels, as the task weighs them, without the task's further terms
    labels: int  #: or 1 for each piece, if the task gives `Losses.of_pieces`
    correct: int  #: labels that were the likeliest token; counted only in an evaluation

    @property
    def loss(self) -> float:
        return self.summed_loss / self.labels


class Tally:
    """Of the labels that one rank holds."""

    def __init__(self) -> None:
        self._origins: list[SampleOrigin] = []
        self._tables: list[torch.Tensor] = []  #: [pieces, 3], as in `SampleScore`

    def add(self, micro_batch: MicroBatch, losses: torch.Tensor, scored: Scored) -> None:
        """Passes over a micro-batch whose losses cannot be matched with its samples."""
        share, owners, origins = scored.share, micro_batch.owners, micro_batch.origins
        is_matched = len(owners) == len(share.run.lengths) and max(owners) + 1 == len(origins)
        if not (origins and is_matched and losses.shape == share.labels.shape):
            return
        losses = losses.detach().double()
        correct = torch.zeros_like(losses) if scored.correct is None else scored.correct.double()
        pieces = to_device(torch.tensor(owners), losses.device)[share.label_samples]
        per_label = torch.stack([losses, torch.ones_like(losses), correct], dim=1)
        self._tables.append(losses.new_zeros(len(origins), 3).index_add_(0, pieces, per_label))
        self._origins += origins

    def add_pieces(self, micro_batch: MicroBatch, losses: torch.Tensor) -> None:
        if micro_batch.origins:
            losses = losses.detach().double()
            self._tables.append(torch.stack([losses, torch.ones_like(losses), torch.zeros_like(losses)], dim=1))
            self._origins += micro_batch.origins

    def read(self) -> list[SampleScore]:
        rows = torch.cat(self._tables).tolist() if self._tables else []
        return [
            SampleScore(origin, loss, int(labels), int(correct))
            for origin, (loss, labels, correct) in zip(self._origins, rows, strict=True)
            if labels
        ]


def joined(parts: Iterable[SampleScore]) -> list[SampleScore]:
    """One for each sample, in the data's order, from its pieces and from the ranks that shared its tokens."""
    whole: dict[int, SampleScore] = {}
    for part in parts:
        part = replace(part, origin=replace(part.origin, piece=None)) if part.origin.piece is not None else part
        if seen := whole.get(part.origin.position):
            part = replace(
                seen,
                summed_loss=seen.summed_loss + part.summed_loss,
                labels=seen.labels + part.labels,
                correct=seen.correct + part.correct,
            )
        whole[part.origin.position] = part
    return [whole[position] for position in sorted(whole)]
