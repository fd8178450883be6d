"""This rank's model stages under Megatron's data parallelism and pipeline schedules."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import _fork_rng

from megatron_patch.checkpoint.distributed import placements
from megatron_patch.config.schema import Config
from megatron_patch.models.common.attention import choose_flash
from megatron_patch.models.common.decoder import Scored
from megatron_patch.models.common.experts import ExpertLoad
from megatron_patch.models.common.tower import Tower
from megatron_patch.models.tuning.layers import apply_tuning, sum_tied_rows
from megatron_patch.models.tuning.plan import plan_tuning
from megatron_patch.planning.memory import GIB, ModelMemory, Recomputed
from megatron_patch.planning.sizes import Sizes
from megatron_patch.runtime.groups import Groups, from_all_ranks
from megatron_patch.runtime.process import keep_freed_memory
from megatron_patch.tasks.base import Losses, MicroBatch, Task
from megatron_patch.training.profiling import mark
from megatron_patch.training.scores import Tally


def rank_memory(config: Config, device: str, everyone: dist.ProcessGroup) -> float | None:
    """In bytes. The same on all ranks: those that share a layer must agree on whether they recompute it."""
    if gib := config.runtime.memory_gib:
        return gib * GIB
    if device != "cuda":
        return None
    return min(from_all_ranks(everyone, torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()))


class _WithoutGradients(torch.nn.Module):
    """In place of Megatron's data-parallel wrapper, which allocates them."""

    def __init__(self, stage: torch.nn.Module) -> None:
        super().__init__()
        self.module = stage

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.module(*arguments, **options)


class Engine:
    @classmethod
    def for_evaluation(cls, task: Task, groups: Groups) -> Self:
        """With the weights of `task.source` loaded, and no memory for gradients or an optimizer. All ranks call it."""
        engine = cls(task, groups, trains=False)
        task.source.weights.fill([block for blocks in engine.placements.values() for block in blocks])
        return engine

    def __init__(self, task: Task, groups: Groups, trains: bool = True) -> None:
        self.task, self.groups, self._trains = task, groups, trains
        layout = groups.layout
        if layout.device == "cpu":
            keep_freed_memory()
        self.tuning = plan_tuning(task.source, task.config)
        self.memory = ModelMemory(task.source, self.tuning).rank(
            layout, groups.megatron.pp.rank(), rank_memory(task.config, layout.device, groups.everyone)
        )
        self.estimated_peak: float | None = None  #: the fullest rank's bytes, once the dearest step has been tried
        #: The attention kernel's name.
        self.attention = "torch's SDPA"
        if (layout.device, layout.precision) == ("cuda", "bf16"):
            self.attention = choose_flash(groups.device, task.source.architecture.decoder.head_dim)
        self.stages: list[Any] = [task.build_model(groups, chunk) for chunk in range(layout.virtual_pipeline)]
        for stage in self.stages:
            apply_tuning(stage, task.source, self.tuning, groups)
        #: This rank's part of each term and measure in the last run of micro-batches: [numerator, denominator].
        self.ratios: dict[str, list[Any]] = {}
        self.tally = Tally()  #: likewise, of each sample's loss
        self._load: ExpertLoad | None = None  #: in the last global batch, if the model has experts
        self.wrapped = [self._wrap(stage, later=chunk > 0) for chunk, stage in enumerate(self.stages)]
        self.placements = placements(self.stages, groups.megatron.dp_cp)  # after wrapping, which moves the values
        #: If the task has a reference, the model has its weights within this. `ReferenceWeights` sets it.
        self.as_reference: Callable[[], contextlib.AbstractContextManager[None]]
        self._set_training(True)
        if trains:
            self._tell_schedules(self.stages[0].config)

    def forward_backward(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        """Leaves the gradient of the mean loss over the global batch. Returns this rank's part of that loss,
        times the global batch's labels."""
        balances = bool(self.task.source.architecture.decoder.experts and self.task.config.train.balance_loss)
        self._expect_frames(micro_batches, passes=1 + balances)
        if self.task.has_reference:
            with self._without_gradients():
                micro_batches = self.with_references(micro_batches)
        mark("optimizer")
        for stage in self.wrapped:
            stage.zero_grad_buffer()
        mark("collectives")
        labels, weights = self._denominators(micro_batches)
        if self.task.source.architecture.decoder.experts:
            loss = self._run_with_experts(micro_batches, weights, labels)
        else:
            loss = self._run(micro_batches, weights, labels)
        sum_tied_rows(self.stages, self.groups)
        return loss

    def expert_metrics(self) -> dict[str, float | None]:
        """Of the last `forward_backward`, and the same on all ranks."""
        if self._load is None:
            return {}
        values = {"balance_loss": self._load.balance_loss(), "busiest_expert_share": self._load.busiest_share()}
        return {name: value.item() if value.isfinite() else None for name, value in values.items()}

    def forward(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        """This rank's part of the labels' summed loss, without further terms. All ranks call it, in `evaluating`."""
        self._expect_frames(micro_batches, passes=1)
        if self.task.has_reference:
            micro_batches = self.with_references(micro_batches)
        return self._run(micro_batches, dict.fromkeys(self.task.terms, 0.0), labels=None)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._set_training(False)
        with self._without_gradients():
            yield
        self._set_training(True)

    def _set_training(self, trains: bool) -> None:
        for stage in self.wrapped:
            stage.train(trains and not self.task.has_reference)  # noise would pass for a difference from that

    def _expect_frames(self, micro_batches: list[MicroBatch], passes: int) -> None:
        """`passes` are those beside the reference's. A frozen tower's features serve them all."""
        if isinstance(tower := getattr(self.stages[0], "tower", None), Tower):
            digests = [digest for each in micro_batches for digest in each.digests]
            tower.repeats.expect(digests * (passes + self.task.has_reference))

    def with_references(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        outputs: dict[int, torch.Tensor] = {}

        def forward(model: Any, micro_batch: MicroBatch, groups: Groups) -> torch.Tensor:
            output = self.task.reference_forward(model, micro_batch, groups)
            if model.module.post_process:
                outputs[id(micro_batch)] = output
            return output

        with self.as_reference():
            self._run(micro_batches, {}, None, forward=forward)
        return [replace(each, reference=outputs.get(id(each))) for each in micro_batches]

    @contextlib.contextmanager
    def _without_gradients(self) -> Iterator[None]:
        overlapping = self.wrapped if self._trains and self.groups.layout.overlap else []
        for stage in overlapping:
            stage.disable_forward_pre_hook(param_sync=True)
        with torch.no_grad():
            yield
        for stage in overlapping:
            stage.enable_forward_pre_hook()

    def most_micro_batches(self, own: int) -> int:
        """Of any replica. All run that many, since a layer may communicate across replicas in each of them."""
        if self.groups.layout.data == 1:
            return own
        most = torch.tensor(own, device=self.groups.device)
        dist.all_reduce(most, dist.ReduceOp.MAX, group=self.groups.megatron.dp)
        return int(most)

    def _tell_schedules(self, config: Any) -> None:
        # Without the count of labels, which is in the loss already: Megatron would take a pass over all gradients.
        config.finalize_model_grads_func = lambda stages, _, **options: finalize_model_grads(stages, **options)
        if not self.groups.layout.overlap:
            return
        if len(self.wrapped) == 1:
            config.no_sync_func = self.wrapped[0].no_sync
            return
        # The schedule starts each stage's exchanges, at the same time on all the ranks of a pipeline.
        config.no_sync_func = [stage.no_sync for stage in self.wrapped]
        config.grad_sync_func = [stage.start_grad_sync for stage in self.wrapped]
        config.param_sync_func = [stage.start_param_sync for stage in self.wrapped]

    def _wrap(self, stage: Any, later: bool) -> Any:
        if not self._trains:
            return _WithoutGradients(stage)
        overlap = self.groups.layout.overlap
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
            align_param_gather=overlap and len(self.stages) > 1,
            pad_buckets_for_high_nccl_busbw=overlap,
        )
        return DistributedDataParallel(stage.config, settings, stage, disable_bucketing=later)

    def _denominators(self, micro_batches: list[MicroBatch]) -> tuple[int, dict[str, float]]:
        """The global batch's labels, which divide the whole loss, and the factor that gives each term its own count."""
        terms = self.task.terms
        own = [[each.labelled, *(each.counts.get(name, 0) for name in terms)] for each in micro_batches]
        totals = torch.tensor(own, dtype=torch.int64).view(-1, 1 + len(terms)).sum(dim=0)
        if self.groups.layout.data > 1:
            dist.all_reduce(totals := totals.to(self.groups.device), group=self.groups.megatron.dp)
        labels, *counts = totals.tolist()
        return max(labels, 1), {name: labels / max(count, 1) for name, count in zip(terms, counts, strict=True)}

    def _run_with_experts(
        self, micro_batches: list[MicroBatch], weights: dict[str, float], labels: int
    ) -> torch.Tensor:
        shape, coefficient = self.stages[0].shape, self.task.config.train.balance_loss
        if self.groups.layout.expert > 1:  # replicas wait for each other in every layer, so their dear ones go together
            micro_batches = sorted(micro_batches, key=lambda each: -each.flops)
        self._load = load = ExpertLoad(shape.experts, shape.layers, self.groups.device)
        if not coefficient:
            loss = self._run(micro_batches, weights, labels, load)
            load.add_up()
            return loss
        with self._without_gradients(), _fork_rng():  # dropout then draws the same in both passes
            self._run(micro_batches, weights, None, load)
        load.add_up()
        load.start_balancing(coefficient)
        loss = self._run(micro_batches, weights, labels, load)
        return loss + coefficient * labels * load.balance_loss() if self.groups.everyone.rank() == 0 else loss

    def _recomputation(self, micro_batches: list[MicroBatch]) -> list[Recomputed]:
        """Ranks that share out experts recompute the same layers, since they exchange tokens again as they do."""
        sizes = list(map(Sizes.of, micro_batches))
        pixel_bytes = sum(each.pixel_bytes for each in sizes)
        own = [self.memory.recomputed(each, len(sizes), pixel_bytes) for each in sizes]
        if self.groups.layout.expert == 1:
            return own
        most = torch.tensor([each.decoder for each in own], device=self.groups.device)
        # Where expert groups straddle the ranks that share a sample, all of a stage hang together.
        sharing, expert, megatron = self.groups.megatron.tp_cp.size(), self.groups.layout.expert, self.groups.megatron
        straddles = expert % sharing and sharing % expert
        dist.all_reduce(most, dist.ReduceOp.MAX, group=megatron.tp_dp_cp if straddles else megatron.ep)
        return [replace(each, decoder=layers) for each, layers in zip(own, most.tolist(), strict=True)]

    def _run(
        self,
        micro_batches: list[MicroBatch],
        weights: dict[str, float],
        labels: int | None,
        load: ExpertLoad | None = None,
        forward: Callable[[Any, MicroBatch, Groups], torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """Without `labels` there is no backward pass. `forward` stands in for the task's."""
        forward_only = labels is None
        count = self.groups.layout.runnable_count(self.most_micro_batches(len(micro_batches)), forward_only)
        if blanks := count - len(micro_batches):  # at the end, so that they do not change what dropout draws
            micro_batches = [*micro_batches, *[self.task.micro_batch(None)] * blanks]
        self.ratios, self.tally = defaultdict(lambda: [0.0, 0.0]), Tally()
        tower = getattr(self.stages[0], "tower", None)
        planned = list(zip(micro_batches, self._recomputation(micro_batches), strict=True))

        def summed(micro_batch: MicroBatch, output: torch.Tensor | Losses) -> tuple[torch.Tensor, ...]:
            losses = output.tokens if isinstance(output, Losses) else output
            total = losses.sum()
            if isinstance(output, Losses):
                total = total + sum(weights[name] * term for name, term in output.terms.items())
                self._note_ratios(output, micro_batch)
            return total / (labels or 1), torch.tensor(0, dtype=torch.int), total.detach().double()

        def forward_step(queue: Iterator[tuple[MicroBatch, Recomputed]], model: Any) -> tuple[torch.Tensor, Callable]:
            mark("decoder")
            micro_batch, recomputed = next(queue)
            model.module.load = load if micro_batch.tokens else None  # a blank's one token is none of the batch's
            model.module.fillers = [sample for sample, owner in enumerate(micro_batch.owners) if owner < 0]
            model.module.recomputed = recomputed.decoder
            if tower is not None:
                tower.recomputed = recomputed.tower
            scored: list[Scored] = []
            model.module.scored = scored
            output = (forward or self.task.forward)(model, micro_batch, self.groups)
            model.module.scored = None
            tensor = output.tokens if isinstance(output, Losses) else output
            if len(scored) == 1:  # of several uses of the head, there is no telling which gave the loss
                self._note_scores(micro_batch, output, scored[0])
            # The schedules look into the output as a tensor, so the rest of it goes round them.
            return tensor, lambda _: summed(micro_batch, output)

        sums = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(planned) for _ in self.wrapped],
            model=self.wrapped,
            num_microbatches=len(micro_batches),
            seq_length=1,  # unused, like the next: stages tell each other their shapes
            micro_batch_size=1,
            forward_only=forward_only,
        )
        mark("collectives")
        nothing = torch.zeros((), dtype=torch.float64, device=self.groups.device)
        return sum(sums, nothing) if self.groups.megatron.tp.rank() == 0 else nothing

    def _note_scores(self, micro_batch: MicroBatch, output: torch.Tensor | Losses, scored: Scored) -> None:
        if self.groups.megatron.tp.rank() > 0:
            return
        if isinstance(output, Losses) and output.of_pieces is not None:
            if self.groups.megatron.cp.rank() == 0:
                self.tally.add_pieces(micro_batch, output.of_pieces)
            return
        self.tally.add(micro_batch, output.tokens if isinstance(output, Losses) else output, scored)
        if scored.correct is not None:
            self.ratios["token_accuracy"][0] += scored.correct.sum()
            self.ratios["token_accuracy"][1] += len(scored.correct)

    def _note_ratios(self, losses: Losses, micro_batch: MicroBatch) -> None:
        megatron = self.groups.megatron
        if megatron.tp.rank() > 0:
            return
        counts = micro_batch.counts if megatron.cp.rank() == 0 else {}  # they are those of the whole micro-batch
        terms = {f"loss_{name}": (term.detach(), counts.get(name, 0)) for name, term in losses.terms.items()}
        for name, (numerator, denominator) in {**terms, **losses.measures}.items():
            self.ratios[name][0] += numerator
            self.ratios[name][1] += denominator
