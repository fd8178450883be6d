"""This rank's model stages under Megatron's data parallelism and pipeline schedules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func

from megatron_patch.checkpoint.blocks import placements
from megatron_patch.models.common.architecture import round_up
from megatron_patch.runtime.groups import Groups
from megatron_patch.tasks.base import MicroBatch, Task


class Engine:
    def __init__(self, task: Task, groups: Groups) -> None:
        self.task, self.groups = task, groups
        layout = groups.layout
        self.stages: list[Any] = [task.build_model(groups, chunk) for chunk in range(layout.virtual_pipeline)]
        self.wrapped = [self._wrap(stage, later=chunk > 0) for chunk, stage in enumerate(self.stages)]
        self.placements = placements(self.stages, groups.megatron.dp_cp)  # after wrapping, which moves the values
        config = self.stages[0].config  # the one that the schedules read
        config.finalize_model_grads_func = finalize_model_grads
        if layout.overlap:
            pauses = [stage.no_sync for stage in self.wrapped]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]

    def forward_backward(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        """Leaves the gradient of the mean loss over the global batch. Returns this rank's part of the summed loss."""
        for stage in self.wrapped:
            stage.zero_grad_buffer()
        return self._run(micro_batches, forward_only=False)

    def forward(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        """This rank's part of the summed loss. Call it inside `evaluating`."""
        return self._run(micro_batches, forward_only=True)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside it replicas never wait for each other, so they may run different numbers of batches."""
        overlap = self.groups.layout.overlap
        for stage in self.wrapped:
            stage.eval()
            if overlap:
                stage.disable_forward_pre_hook(param_sync=True)
        with torch.no_grad():
            yield
        for stage in self.wrapped:
            stage.train()
            if overlap:
                stage.enable_forward_pre_hook()

    def _wrap(self, stage: Any, later: bool) -> Any:
        overlap = self.groups.layout.overlap
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
        )
        return DistributedDataParallel(stage.config, settings, stage, disable_bucketing=later)

    def _runnable_count(self, count: int, forward_only: bool) -> int:
        layout = self.groups.layout
        if layout.virtual_pipeline == 1:
            return max(count, 1)
        # Virtual stages take micro-batches in rounds. With a single round the first rank never leaves its warm-up,
        # and the exchange of shapes deadlocks with the others' backward passes.
        return max(round_up(count, layout.pipeline), layout.pipeline * (1 if forward_only else 2))

    def _run(self, micro_batches: list[MicroBatch], forward_only: bool) -> torch.Tensor:
        blanks = self._runnable_count(len(micro_batches), forward_only) - len(micro_batches)
        micro_batches = [*micro_batches, *[self.task.micro_batch(None)] * blanks]

        def summed(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            total = losses.sum()
            # Megatron adds up the counts over the global batch, and divides the gradients by the result.
            return total, torch.full((), len(losses), dtype=torch.int, device=total.device), total.detach().double()

        def forward_step(queue: Iterator[MicroBatch], model: Any) -> tuple[torch.Tensor, Callable]:
            return self.task.forward(model, next(queue), self.groups), summed

        sums = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(micro_batches) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=len(micro_batches),
            seq_length=1,  # unused, like the next: stages tell each other their shapes
            micro_batch_size=1,
            forward_only=forward_only,
        )
        nothing = torch.zeros((), dtype=torch.float64, device=self.groups.device)
        return sum(sums, nothing) if self.groups.megatron.tp.rank() == 0 else nothing
