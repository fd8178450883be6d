"""One rank's state in a run, and the things that the loop does with it."""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_patch.checkpoint.descriptions import merge_patches
from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.config.schema import Config
from megatron_patch.data.loader import Step
from megatron_patch.errors import UserError
from megatron_patch.models.source import ModelSource
from megatron_patch.runtime.groups import Groups, from_all_ranks, on_first_rank
from megatron_patch.tasks.base import Task
from megatron_patch.training import measuring
from megatron_patch.training.engine import Engine
from megatron_patch.training.evaluation import evaluate
from megatron_patch.training.feeding import Feeder, share
from megatron_patch.training.optimizer import Optimizer
from megatron_patch.training.resuming import TrainingState
from megatron_patch.training.saving import Saver
from megatron_patch.training.schedule import learning_rate, total_steps


class Trainer:
    def __init__(
        self, config: Config, source: ModelSource, task: Task, groups: Groups, data: str, state: TrainingState
    ) -> None:
        """Opens the data first, so that any fault in it shows before the weights load."""
        self.config, self.source, self.task, self.groups, self.state = config, source, task, groups, state
        self._feeder: Feeder | None = None
        self._validation: Mapping[str, Iterable[Any]] = {}
        samples = 0
        if groups.reads_data:
            place = (groups.megatron.dp.rank(), groups.layout.data)
            loader, self._validation = task.loader(data, *place), task.validation(data, *place)
            if state.step:
                loader.load_state_dict({int(stream): at.encode() for stream, at in state.streams.items()})
            self._feeder, samples = Feeder(loader, task, groups.device), loader.samples_per_pass
        self._samples_per_pass = on_first_rank(groups.replica, lambda: samples)
        groups.everyone.barrier().wait()
        self.engine = Engine(task, groups)
        self.optimizer = Optimizer(self.engine, config.optimizer)
        # An adapter's own tensors are fp32, and may be frozen too.
        idle_factors = self.engine.tuning.added.keys() - self.engine.tuning.trained
        self.optimizer.load_weights(
            source.weights, set(source.tensor_types.values()) == {"bfloat16"} and not idle_factors
        )
        if state.step:
            self.optimizer.load_moments(source.weights, state.updates)
        self.saver = Saver(config.run, source.location.files, task.best_by)
        self._peak_flops = measuring.rank_peak_flops(
            groups.layout.device, groups.layout.precision, config.runtime.peak_tflops
        )
        self._recent_seconds: deque[float] = deque(maxlen=50)
        self._bad_steps = 0

    @property
    def total_steps(self) -> int:
        return total_steps(self.config.train, self.state.step, self.state.samples, self._samples_per_pass)

    @property
    def finished(self) -> bool:
        return self.state.step >= self.total_steps

    def step(self) -> dict[str, Any]:
        """Trains on the next global batch, and returns its line of metrics."""
        train, groups, started = self.config.train, self.groups, time.perf_counter()
        model_parallel_cuda_manual_seed(train.seed + self.state.step + 1)  # so a checkpoint needs no random state
        data = self._feeder.next_step(last=self.state.step + 1 == train.steps) if self._feeder else Step([], 0, {})
        waited = time.perf_counter() - started
        micro_batches = share(data.batches, groups)
        totals = measuring.add_up(self.engine.forward_backward(micro_batches), data, groups)
        state = self.state = replace(
            self.state,
            step=self.state.step + 1,
            samples=self.state.samples + totals.samples,
            skipped=self.state.skipped + sum(totals.skipped.values()),
        )
        lr = learning_rate(self.config.optimizer, state.step, self.total_steps)
        norm = self.optimizer.step(lr) if totals.loss is not None else math.nan
        self._count_bad_step(totals.labelled > 0 and not math.isfinite(norm))
        if groups.device.type == "cuda":
            torch.cuda.synchronize()
        cost = sum(each.flops for each in data.batches)  # unlike `data.cost`, without rows that failed to decode
        own = [time.perf_counter() - started, waited, measuring.peak_memory_bytes(groups.layout.device), cost]
        seconds, waited, memory, cost = measuring.highest(own, groups)
        self._recent_seconds.append(seconds)
        return {
            "step": state.step,
            "loss": totals.loss,
            "grad_norm": norm if math.isfinite(norm) else None,
            "lr": lr,
            "tokens": totals.tokens,
            "labelled_tokens": totals.labelled,
            "samples": totals.samples,
            "epoch": state.samples / self._samples_per_pass,
            "skipped": sum(totals.skipped.values()),
            "skipped_total": state.skipped,
            "skipped_reasons": totals.skipped,
            "shrunk": totals.shrunk,
            **totals.counts,
            **(measuring.add_ratios([self.engine.ratios], groups) if self.task.terms else {}),
            "imbalance": cost * groups.layout.data / totals.flops if totals.flops else 1.0,
            "step_seconds": seconds,
            "data_seconds": waited,
            "tokens_per_second": totals.tokens / seconds,
            "mfu": self._peak_flops and totals.flops / (seconds * self._peak_flops * groups.layout.ranks),
            "peak_memory_gib": memory / 2**30,
            "seconds_left": fmean(self._recent_seconds) * (self.total_steps - state.step),
        }

    def evaluate(self) -> dict[str, Any]:
        """A line of metrics, or nothing if there is no validation split."""
        results = evaluate(self.engine, self._validation)
        return results and {"step": self.state.step, **results}

    def save(self) -> None:
        own = self._feeder.positions if self._feeder else {}
        streams = {str(n): at.decode() for some in from_all_ranks(self.groups.everyone, own) for n, at in some.items()}
        state = replace(self.state, streams=streams, updates=self.optimizer.updates)
        patches = merge_patches(self.source.patches, self.task.export_patches())
        tuning = self.source.stored_tuning(self.engine.tuning.trained)
        manifest = Manifest(self.source.tensor_types, patches, training=asdict(state), tuning=tuning)
        frozen = self.optimizer.frozen if self.source.adapter else None
        self.saver.save(state.step, self.optimizer.blocks_to_save(with_frozen=frozen is None), manifest, frozen)

    def close(self) -> None:
        self.saver.wait()
        self.saver.remove_old()  # the last evaluation may have found a new best
        if self._feeder:
            self._feeder.close()

    def _count_bad_step(self, bad: bool) -> None:
        self._bad_steps = self._bad_steps + 1 if bad else 0
        if self._bad_steps >= self.config.optimizer.max_bad_steps:
            self.saver.wait()
            raise UserError(
                f"The loss or gradient was not finite in {self._bad_steps} steps in a row, up to step "
                f"{self.state.step}. None of them changed the weights. Lower optimizer.lr, or check the model's values."
            )
