"""The weights that a run began with, for a task that compares the model with them. They take no GPU memory.

Only what trains is kept, in fp32 in host memory, and of that each rank has the part that it updates. For a pass of the
reference, the model's own weights wait in its gradient buffers, which are idle between steps. No score is ever stored,
so none can be stale.
"""

import contextlib
from collections.abc import Iterator

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_patch.checkpoint.distributed import REFERENCE, ReferenceReader, cut
from megatron_patch.models.weights import Weights
from megatron_patch.training.optimizer import Optimizer
from megatron_patch.training.profiling import mark
from megatron_patch.training.resuming import Origin


class ReferenceWeights:
    def __init__(self, optimizer: Optimizer) -> None:
        """With its values still to be loaded."""
        self._engine = engine = optimizer.engine
        self._trained = [parameter for parameter in engine.placements if parameter.requires_grad]
        is_on_gpu = engine.groups.device.type == "cuda"
        self._parts = [
            (parameter, start, torch.empty(len(master), pin_memory=is_on_gpu))
            for parameter, start, master, _ in optimizer.owned()
        ]
        engine.as_reference = self._in_place

    def load(self, origin: Origin) -> str:
        """Returns a line for the console. A branch from a run that had no reference begins with its own weights."""
        is_stored = origin.kind == "resume"
        if origin.kind == "branch":
            is_stored = ReferenceReader(origin.source.location.folder).has_reference
        self.read(origin.source.weights, REFERENCE if is_stored else "")
        which = "the one that the checkpoint holds" if is_stored else f"the model at step {origin.state.step}"
        return f"The reference is {which}. Dropout and drop path are off."

    def read(self, weights: Weights, prefix: str = "") -> None:
        weights.fill(self.blocks(prefix))

    def blocks(self, prefix: str = REFERENCE) -> list[ShardedTensor]:
        placements = self._engine.placements
        return [block for each, start, values in self._parts for block in cut(placements[each], start, values, prefix)]

    @contextlib.contextmanager
    def _in_place(self) -> Iterator[None]:
        """All ranks enter it without gradients, and with no gathering of parameters under way."""
        mark("optimizer")
        buffers = [parameter.main_grad for parameter in self._trained]  # type: ignore[attr-defined]
        _copy(buffers, self._trained)
        for parameter, start, values in self._parts:
            parameter.view(-1)[start : start + len(values)].copy_(values, non_blocking=True)
        for stage in self._engine.wrapped:
            stage.start_param_sync(force_sync=True)
        try:
            yield
        finally:  # in fp32 these are the masters too, which a save would write
            mark("optimizer")
            _copy(self._trained, buffers)


def _copy(targets: list, sources: list) -> None:
    if targets:  # a stage may train nothing
        torch._foreach_copy_(targets, sources)
