"""Notices a run that has diverged, before its weights are saved or exported."""

import math
from collections.abc import Iterable

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_patch.errors import UserError
from megatron_patch.runtime.groups import Groups, from_all_ranks
from megatron_patch.tasks.base import MicroBatch
from megatron_patch.training.engine import Engine
from megatron_patch.training.measuring import add_sums
from megatron_patch.training.optimizer import Optimizer

#: A loss of this many times that of a uniform guess is beyond any working model.
EXPLODED = 10


class DivergedError(UserError):
    """Every rank raises it at the same point."""


class DivergenceWatch:
    def __init__(self, engine: Engine, optimizer: Optimizer) -> None:
        self._engine, self._optimizer = engine, optimizer
        self._ceiling = EXPLODED * max(
            math.log(engine.task.source.architecture.decoder.vocab), engine.task.untrained_loss
        )
        self._bad_steps = 0
        self._probe: list[MicroBatch] | None = None  #: from the last step that was finite

    @property
    def can_judge(self) -> bool:
        """False while every step of this start has been bad: there is then no telling bad data from bad weights."""
        return self._probe is not None or not self._bad_steps

    def note(self, step: int, is_finite: bool, micro_batches: list[MicroBatch]) -> None:
        self._bad_steps = 0 if is_finite else self._bad_steps + 1
        if is_finite:
            self._probe = micro_batches[:1]
        elif self._bad_steps >= self._optimizer.config.max_bad_steps:
            self.fail(step)

    def fail(self, step: int) -> None:
        raise DivergedError(
            f"The loss or gradient was not finite in {self._bad_steps} steps in a row, up to step {step}"
        )

    def has_exploded(self, step: int, is_fatal: bool) -> bool:
        """Tries the weights as they are, since a step's own loss comes from before its update. Raises if not finite."""
        groups = self._engine.groups
        if key := first_not_finite(self._optimizer.blocks_to_save(with_frozen=False), groups):
            raise DivergedError(f"After step {step}, {key} is not finite")
        if self._probe is None:
            return False
        probe = [self._engine.task.smaller(each) for each in self._probe]
        own_labels = sum(each.labelled for each in probe) if groups.reads_data else 0
        loss, labels = add_sums([self._engine.forward_backward(probe).item(), own_labels], groups)
        norm = self._optimizer.discard_gradient()
        if labels and not (math.isfinite(loss) and math.isfinite(norm)):
            raise DivergedError(f"After step {step}, the loss or gradient is not finite on samples where it was before")
        # A norm whose input overflows gives zeros. The model then guesses, and has no gradient to recover by.
        if labels and not norm and math.isclose(loss / labels, self._ceiling / EXPLODED, rel_tol=1e-4):
            raise DivergedError(f"After step {step}, the activations have exploded")
        exploded = loss > self._ceiling * labels
        if exploded and is_fatal:
            guess = self._ceiling / EXPLODED
            raise DivergedError(
                f"By step {step} the loss has exploded to {loss / labels:,.1f}; a guess gets {guess:.1f}"
            )
        return exploded


def first_not_finite(blocks: Iterable[ShardedTensor], groups: Groups) -> str | None:
    """The key of such a block on any rank. Extremes show NaN and infinity alike, and take no memory."""
    blocks = [block for block in blocks if block.data.numel()]
    finite = [torch.stack(block.data.aminmax()).isfinite().all().to(groups.device) for block in blocks]
    verdicts = torch.stack(finite).tolist() if finite else []
    own = next((block.key for block, is_finite in zip(blocks, verdicts, strict=True) if not is_finite), None)
    return next(filter(None, from_all_ranks(groups.everyone, own)), None)
