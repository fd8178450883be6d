"""What the training loop asks of a task.

Most tasks subclass `ChatTask`. A frozen tower encodes a repeated frame once in a step, but for a subclass only if it
sets `keeps_pixels = True`. One that adds to `micro_batch` should add the same to `dearest_micro_batch`.

A task that sets `has_reference` compares the model with its own start. Before each step and in each evaluation, the
micro-batches first go through `reference_forward` without gradients, while the model has the weights that it began
with. `forward` then finds each result in `MicroBatch.reference`. Dropout and drop path are off throughout. The loop
keeps those weights in host memory and in every checkpoint, so a resume, a branch and `evaluate` have the same one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from megatron_patch.checkpoint.descriptions import Patches
from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.data.loader import BatchLoader, StepLoader
from megatron_patch.data.origins import SampleOrigin
from megatron_patch.models.source import ModelSource
from megatron_patch.registry import resolved
from megatron_patch.runtime.groups import Groups


@dataclass(frozen=True)
class MicroBatch:
    description: Any  #: small, picklable and on the CPU; every rank of the replica gets it
    pixels: dict[str, torch.Tensor]  #: only the first stage gets these, on its device
    samples: int
    tokens: int
    labelled: int  #: the loss's denominator
    flops: float
    counts: dict[str, int] = field(default_factory=dict)  #: the denominator of each of the task's `terms`
    prefixed: int = 0  #: for estimates: the sum of its `TokenRun.prefixes`
    kept_values: int = 0  #: for estimates: a first-stage rank's activations outside the tower and the decoder
    recomputable_values: int = 0  #: further ones there, which go if any of the tower is recomputed
    head_values: int = 0  #: for estimates: a last-stage rank's activations beyond the language model's head
    lengths: tuple[int, ...] = ()  #: for estimates: of its samples
    frames: tuple[tuple[int, int], ...] = ()  #: for estimates: each one's height and width in patches
    digests: tuple[int, ...] = ()  #: of the frames whose features may serve again within the step
    #: For each sequence of its `TokenRun`, the number of its piece in the loader's batch, or -1 for a filler.
    #: Without them, no sample gets a loss of its own.
    owners: tuple[int, ...] = ()
    origins: tuple[SampleOrigin, ...] = ()  #: of those pieces; the loop sets them
    reference: torch.Tensor | None = None  #: on the last stage, what `reference_forward` gave. A blank may have none


@dataclass(frozen=True)
class Losses:
    """For a loss with further terms. They and the measures are the same on every tensor-parallel rank.

    Those of context-parallel ranks are added up.
    """

    tokens: torch.Tensor  #: each label's
    terms: dict[str, torch.Tensor]  #: weighted sums, each to be divided by its count over the global batch
    measures: Mapping[str, tuple[float | torch.Tensor, float]] = field(default_factory=dict)  #: each is a fraction
    #: Each piece's own loss, where that is no mean of `tokens`. Pieces then count alike, and have no token accuracy.
    of_pieces: torch.Tensor | None = None


class Task(Protocol):
    """What is learnt. Each rank makes one as `TaskClass(source, config)`, before any weights load."""

    source: ModelSource
    config: Config
    terms: tuple[str, ...] = ()  #: the names in `Losses.terms` and `MicroBatch.counts`
    best_by: str | None = None  #: the measure whose highest value marks the best checkpoint; else the lowest loss
    has_reference: bool = False
    untrained_loss: float = 0.0  #: if it is above a uniform guess's cross-entropy. Ten times that is an explosion

    def loader(self, data: Data, dp_rank: int, dp_size: int) -> StepLoader[Any]: ...

    def validation(self, data: Data, dp_rank: int, dp_size: int) -> Mapping[str, BatchLoader[Any]]:
        """This rank's batches of each validation set. They can be iterated again."""

    def micro_batch(self, batch: Any | None) -> MicroBatch:
        """For None, one that adds nothing to the loss and only keeps ranks in step. It should be as small as can be."""

    def dearest_micro_batch(self) -> MicroBatch | None:
        """A made-up one that takes as much memory as the keys allow, if they bound that."""
        return None

    def smaller(self, micro_batch: MicroBatch) -> MicroBatch:
        """Some of its samples, with labels, to try the weights on before a save."""
        return micro_batch

    def build_model(self, groups: Groups, chunk: int) -> torch.nn.Module:
        """One stage, with its values still to be loaded. `chunk` counts this rank's virtual stages."""

    def forward(self, model: torch.nn.Module, micro_batch: MicroBatch, groups: Groups) -> torch.Tensor | Losses:
        """The stage's output: on the last stage, the loss of each label that this rank holds."""

    def reference_forward(self, model: torch.nn.Module, micro_batch: MicroBatch, groups: Groups) -> torch.Tensor:
        """The stage's output. On the last stage, it may be any tensor."""
        raise NotImplementedError

    def export_patches(self) -> Patches: ...

    def learnt_patches(self, counts: Mapping[str, int]) -> Patches:
        """Further ones, from the sum of the `counts` of the pieces that have trained so far."""
        return {}


def make_task(source: ModelSource, config: Config) -> Task:
    task_class: Any = resolved(source.location.choose_task(config).task)
    return task_class(source, config)
