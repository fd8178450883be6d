"""One rank's state in a run, and the loop that trains, evaluates and saves it."""

import gc
import itertools
import logging
import math
import time
from collections import Counter, deque
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from megatron_patch.checkpoint.descriptions import add_patches, merge_patches, without_videos
from megatron_patch.checkpoint.manifest import Manifest
from megatron_patch.config.schema import Interval
from megatron_patch.data.loader import Step
from megatron_patch.data.skips import MIN_SAMPLES_JUDGED, check_skipped
from megatron_patch.data.waiting import giving_up_when
from megatron_patch.errors import UserError
from megatron_patch.models.conversion import exact_types
from megatron_patch.runtime.groups import Groups, from_all_ranks, on_first_rank
from megatron_patch.runtime.process import StopRequest, collector_paused
from megatron_patch.tasks.base import MicroBatch, Task
from megatron_patch.training import measuring
from megatron_patch.training.divergence import DivergenceWatch, first_not_finite
from megatron_patch.training.engine import Engine
from megatron_patch.training.feeding import Feed, share
from megatron_patch.training.fitting import explaining_memory, try_dearest_step
from megatron_patch.training.measuring import ValidationDataError, evaluate, highest
from megatron_patch.training.optimizer import Optimizer
from megatron_patch.training.profiling import Profile, describe_profile, mark
from megatron_patch.training.reference import ReferenceWeights
from megatron_patch.training.reporting import Reporter
from megatron_patch.training.saving import Saver
from megatron_patch.training.scores import SampleScore, joined
from megatron_patch.training.start import Start, sets_budgets
from megatron_patch.training.state import TrainingState, learning_rate, total_steps
from megatron_patch.training.step_samples import StepSamples, samples_of

logger = logging.getLogger(__name__)

OUT_OF_TIME = -1
SEED_STRIDE = 0x9E3779B1  #: between ranks; it keeps their seeds far apart within 32 bits


class Trainer:
    def __init__(self, start: Start, task: Task, groups: Groups, feed: Feed) -> None:
        """Takes all that the run will need from the model's folder."""
        self.config, self.state, self.task, self.groups, self._feed = start.config, start.state, task, groups, feed
        self.source = source = task.source
        #: Where this folder's record begins, if this start begins it.
        self.first_step = None if start.origin.kind == "resume" else self.state.step
        self._check_skips()
        self.saver = Saver(self.config.run, str(self.state.run_id), source, task.best_by)
        self._patches = merge_patches(source.patches, task.export_patches())
        with explaining_memory(self.config, "for the weights, their gradients and the optimizer's state"):
            self.engine = Engine(task, groups)
            self.optimizer = Optimizer(self.engine, self.config.optimizer)
            self._reference = ReferenceWeights(self.optimizer) if task.has_reference else None
            self.notes = [self._reference.load(start.origin)] if self._reference else []  #: for the console
            self._load_weights()
            self.optimizer.allocate_moments()
        self.notes += [self.optimizer.kernels] if groups.layout.device == "cuda" else []
        if self.state.step < self.total_steps:
            self.notes += try_dearest_step(self.engine, self.optimizer)
        self._profile: Profile | None = None
        self._watch = DivergenceWatch(self.engine, self.optimizer)
        self._peak_flops = measuring.rank_peak_flops(
            groups.layout.device, groups.layout.precision, self.config.runtime.peak_tflops
        )
        self._recent_seconds: deque[float] = deque(maxlen=50)
        self._saved_step = self.state.step if start.origin.kind == "resume" else None
        self.ends_early = False  #: a callback has asked for it
        self._waited = 0.0
        self._outcome: tuple[bool, list[MicroBatch]] | None = None  #: of the last step, unless it had no labels
        self.samples = StepSamples(self.state.step, feed.fingerprint, [])  #: of the last step; only rank 0 has them

    @property
    def total_steps(self) -> int:
        return total_steps(self.config.train, self.state, self._feed.samples_per_pass)

    @property
    def finished(self) -> bool:
        return self.ends_early or self.state.step >= self.total_steps

    def wait_for_data(self, stop: StopRequest) -> int:
        """Returns the signal that any rank got meanwhile, or 0. If a loader fails, the steps so far are saved."""
        first, last = self.config.run.profile or (0, 0)
        if first <= self.state.step + 1 <= last and not self._profile:
            self._profile = Profile(self.engine.stages, self.groups.device, self.state.step + 1)
        mark("data")
        started = time.perf_counter()
        error = self._feed.wait(stop)
        self._waited = time.perf_counter() - started
        failed, signal = measuring.highest([error is not None, stop.signal_number], self.groups)
        if failed and not signal:
            self._save_and_wait()
            causes = from_all_ranks(self.groups.everyone, error and str(error))
            raise error or UserError(next(filter(None, causes), "Another rank's loader failed."))
        return int(signal)

    def step(self) -> dict[str, Any]:
        """Trains on the next global batch, and returns its line of metrics."""
        # A rank that collects garbage within a step holds up the others. Between steps, they all do so together.
        with collector_paused(), explaining_memory(self.config, f"in step {self.state.step + 1}"):
            metrics = self._step()
        if len(self._recent_seconds) == 1:
            gc.freeze()  # what is there after the first step stays, so collections need not walk it again
        if self._profile:
            self._profile.pause()
        return metrics

    def end_profile(self, stopping: bool) -> None:
        """If its last step, or the run's, has been taken. The first rank of each pipeline stage writes a trace."""
        if not self._profile or not (stopping or self.state.step == (self.config.run.profile or [0])[-1]):
            return
        groups, first, last = self.groups, self._profile.first_step, self.state.step
        rank, folder = groups.everyone.rank(), Path(self.config.run.dir, "profile")
        leads = rank % (groups.layout.ranks // groups.layout.pipeline) == 0
        seconds = self._profile.stop(folder / f"steps-{first}-{last}-rank-{rank}.json.gz" if leads else None)
        self._profile = None
        by_rank = dict(filter(None, from_all_ranks(groups.everyone, (rank, seconds) if leads else None)))
        if rank == 0:
            table = describe_profile(by_rank, last - first + 1)
            logger.info("The time of steps %d to %d, with traces in %s:\n%s", first, last, folder, table)

    def _step(self) -> dict[str, Any]:
        train, groups, started = self.config.train, self.groups, time.perf_counter() - self._waited
        # By step, so that a checkpoint needs no random state. Only tensor-parallel ranks share their draws.
        place = groups.everyone.rank() // groups.layout.tensor
        model_parallel_cuda_manual_seed((train.seed + self.state.step + 1 + place * SEED_STRIDE) % 2**32)
        data = self._feed.next_step(last=self.state.step + 1 == train.steps)
        # A skipped step is not even tried, since it may be one that runs out of memory.
        is_skipped = self.state.step + 1 in train.skip_steps
        micro_batches = [] if is_skipped else share(data.batches, groups)
        no_loss = torch.full((), math.nan, dtype=torch.float64, device=groups.device)
        totals = measuring.add_up(no_loss if is_skipped else self.engine.forward_backward(micro_batches), data, groups)
        own_scores = [] if is_skipped else self.engine.tally.read()
        state = self._advance(replace(totals, has_video=False, counts={}) if is_skipped else totals)
        lr = learning_rate(self.config.optimizer, state.step, self.total_steps)
        norm = self.optimizer.step(lr) if totals.loss is not None else math.nan
        self._outcome = (math.isfinite(norm), micro_batches) if totals.labelled and not is_skipped else None
        scores = self._collect_samples(data, own_scores, is_skipped)
        losses, worst = measuring.dataset_losses(scores), self.samples.worst
        datasets = {name: {**counts, "loss": losses.get(name)} for name, counts in totals.datasets.items()}
        if groups.device.type == "cuda":
            torch.cuda.synchronize()
        mark("collectives")
        cost = sum(each.flops for each in data.batches)  # unlike `data.cost`, without rows that failed to decode
        own = [time.perf_counter() - started, self._waited, measuring.peak_memory_bytes(groups.layout.device), cost]
        seconds, waited, memory, cost = measuring.highest(own, groups)
        self._recent_seconds.append(seconds)
        pace = 0.0 if is_skipped else 1 / seconds
        return {
            "step": state.step,
            "loss": totals.loss,
            "grad_norm": norm if math.isfinite(norm) else None,
            "lr": lr,
            "tokens": totals.tokens,
            "labelled_tokens": totals.labelled,
            "samples": totals.samples,
            "epoch": state.samples / self._feed.samples_per_pass,
            "skipped": sum(totals.skipped.values()),
            "skipped_total": state.skipped,
            "skipped_reasons": totals.skipped,
            "shrunk": totals.shrunk,
            **totals.counts,
            "worst_sample": worst and worst.named(),
            **({"skipped_step": True} if is_skipped else {}),
            **({"datasets": datasets} if datasets else {}),
            **(measuring.add_ratios([self.engine.ratios], groups) if self.task.terms and not is_skipped else {}),
            **({} if is_skipped else self.engine.expert_metrics()),
            "imbalance": cost * groups.layout.data / totals.flops if totals.flops else 1.0,
            "step_seconds": seconds,
            "data_seconds": waited,
            "tokens_per_second": totals.tokens * pace,
            "mfu": self._peak_flops and totals.flops * pace / (self._peak_flops * groups.layout.ranks),
            "peak_memory_gib": memory / 2**30,
            "seconds_left": fmean(self._recent_seconds) * (self.total_steps - state.step),
        }

    def check_step(self) -> None:
        """Raises if the run cannot go on after its last step. That step's metrics have been written by then."""
        self.saver.check()
        if self._outcome:
            self._watch.note(self.state.step, *self._outcome)
        try:
            self._check_skips()
        except UserError:
            self._save_and_wait()
            raise

    def evaluate(self) -> dict[str, Any]:
        """A line of metrics, or nothing if there is no validation split."""
        try:
            results = evaluate(self.engine, self._feed.validation, self.config.data.max_skipped)
        except ValidationDataError:
            self._save_and_wait()
            raise
        if results:
            self.state = replace(self.state, metrics=self.state.metrics | results)
            if self._saved_step == self.state.step:
                self.saver.add_metrics(self.state.step, self.state.metrics)
        return results and {"step": self.state.step, **results}

    def save(self, only_as_best: bool = False) -> None:
        """Unless this step is saved already, or is only the start. Weights that have diverged raise instead."""
        step = self.state.step
        if step == self._saved_step or (step == self.first_step and not (only_as_best or self.finished)):
            return
        if not self._watch.can_judge:
            if self.finished:
                self._watch.fail(step)
            return
        exploded = self._watch.has_exploded(step, is_fatal=self.finished and self.config.run.export == "last")
        positions = from_all_ranks(self.groups.everyone, self._feed.positions)
        streams = {str(stream): at.decode() for some in positions for stream, at in some.items()}
        state = replace(
            self.state, streams=streams, updates=self.optimizer.updates, exploded=exploded, only_as_best=only_as_best
        )
        tuning = self.source.stored_tuning(self.engine.tuning.trained)
        patches = self._patches if state.has_seen_video or sets_budgets(self.config) else without_videos(self._patches)
        manifest = Manifest(
            self.source.tensor_types,
            add_patches(patches, self.task.learnt_patches(state.counts)),
            training=asdict(state),
            tuning=tuning,
            expert_layout=self.source.expert_layout,
        )
        frozen = self.optimizer.frozen if self.source.adapter else None
        blocks = self.optimizer.blocks_to_save(with_frozen=frozen is None)
        if self._reference:
            frozen = [*(frozen or ()), *self._reference.blocks()]
        self.saver.save(step, blocks, manifest, frozen)
        self._saved_step = step

    def _collect_samples(self, data: Step[MicroBatch], own: list[SampleScore], is_skipped: bool) -> list[SampleScore]:
        """Sets `samples` on rank 0, and returns their scores there."""
        ranks = measuring.to_first_rank((data.origins, own), self.groups)
        scores = joined(score for _, some in ranks for score in some)
        pieces = itertools.chain.from_iterable(batch for origins, _ in ranks for batch in origins)
        samples = samples_of(pieces, {score.origin.position: score.loss for score in scores})
        self.samples = StepSamples(self.state.step, self._feed.fingerprint, samples, is_skipped)
        return scores

    def _check_skips(self) -> None:
        """Each loader judges what it has skipped since this start. All ranks and starts together may still be over."""
        passes, in_this_pass = divmod(self.state.samples, size := self._feed.samples_per_pass)
        judged = passes * size + (max(in_this_pass, min(MIN_SAMPLES_JUDGED, size)) if in_this_pass else 0)
        check_skipped(self.state.skipped_reasons, judged, self.config.data.max_skipped, "training")

    def _save_and_wait(self) -> None:
        self.save()
        self.saver.wait()

    def _advance(self, totals: measuring.StepTotals) -> TrainingState:
        before, size = self.state, self._feed.samples_per_pass
        self.state = replace(
            before,
            step=before.step + 1,
            samples=before.samples + totals.samples,
            rows=before.rows + totals.rows,
            skipped=before.skipped + sum(totals.skipped.values()),
            skipped_reasons=dict(Counter(before.skipped_reasons) + Counter(totals.skipped)),
            metrics={"loss": totals.loss},
            has_seen_video=before.has_seen_video or totals.has_video,
            counts=dict(Counter(before.counts) + Counter(totals.counts)),
            ends_epoch=(before.samples + totals.samples) // size > before.samples // size,
        )
        return self.state

    def _load_weights(self) -> None:
        source = self.source
        beyond_bf16 = {key for key, own in exact_types(source).items() if own != torch.bfloat16}
        beyond_bf16 |= self.engine.tuning.added.keys()  # an adapter's own tensors are fp32, and may be frozen too
        self.optimizer.load_weights(source.weights, beyond_bf16)
        if self.state.step:
            self.optimizer.load_moments(source.weights, self.state.updates)
        for opened in filter(None, (source, source.named)):
            opened.location.release()
        if key := first_not_finite((block for some in self.engine.placements.values() for block in some), self.groups):
            where = source.location.folder if self.state.step else self.state.model_path
            names = next((", ".join(rule.sources) for rule in source.mapping.rules if rule.key == key), key)
            raise UserError(f"In {where}, {names} is not finite. Start from a sound model.")


def run_loop(trainer: Trainer, reporter: Reporter | None, stop: StopRequest, started_at: float) -> int:
    """Returns 0 if the run is complete, or else the signal that stopped it, or OUT_OF_TIME. Its last step is saved."""
    run, saved_at, by_the_clock = trainer.config.run, time.monotonic(), False
    evaluated = on_first_rank(trainer.groups.everyone, lambda: reporter.evaluated_steps if reporter else set())
    trainer.ends_early |= on_first_rank(trainer.groups.everyone, lambda: _is_asked_to_stop(reporter))
    while True:
        # After the step's save, so that a long or failing evaluation loses nothing. A resumed run makes up for it.
        if trainer.state.step not in evaluated and _is_evaluation_due(trainer, by_the_clock):
            try:
                with giving_up_when(lambda: stop.signal_number):
                    _evaluate(trainer, reporter)
            except ValidationDataError:  # the step is saved
                if signalled := int(highest([stop.signal_number], trainer.groups)[0]):
                    return signalled
                raise
        if trainer.finished:
            trainer.save()  # it is saved already, unless a callback ended the run after an evaluation
            return 0

        if signalled := trainer.wait_for_data(stop):
            trainer.save()
            return signalled
        metrics = trainer.step()
        if reporter:
            reporter.training_step(metrics, trainer.samples, trainer.total_steps)
            reporter.saved(trainer.saver.newly_written())
        trainer.check_step()

        now = time.monotonic()  # clocks and signals differ between ranks, so they agree on them
        own = [stop.signal_number, _is_asked_to_stop(reporter), now - started_at, now - saved_at]
        signal, asked_to_stop, running, unsaved = highest(own, trainer.groups)
        trainer.ends_early = bool(asked_to_stop)
        stopping = not trainer.finished and (signal or _passed(run.time_limit_minutes, running))
        trainer.end_profile(bool(trainer.finished or stopping))
        by_the_clock = _passed(run.save_minutes, unsaved)
        if trainer.finished or stopping or by_the_clock or _is_at(run.save_every, trainer.state):
            trainer.save()
            saved_at = time.monotonic()
        if stopping:
            return int(signal) or OUT_OF_TIME


def _is_evaluation_due(trainer: Trainer, by_the_clock: bool) -> bool:
    run, state = trainer.config.run, trainer.state
    if state.step == trainer.first_step:
        return bool(run.eval_first)
    if run.eval_every is None:
        return trainer.finished or by_the_clock or _is_at(run.save_every, state)
    return trainer.finished or _is_at(run.eval_every, state)


def _evaluate(trainer: Trainer, reporter: Reporter | None) -> None:
    """Every evaluated step competes for best, so a new best is saved. The model of step 0 only needs it for export."""
    if not (metrics := trainer.evaluate()):
        return
    is_best = on_first_rank(trainer.groups.everyone, lambda: reporter and reporter.evaluation(metrics))
    trainer.ends_early = on_first_rank(trainer.groups.everyone, lambda: _is_asked_to_stop(reporter))
    if is_best and (trainer.state.step != trainer.first_step or trainer.config.run.export == "best"):
        trainer.save(only_as_best=True)


def _is_asked_to_stop(reporter: Reporter | None) -> bool:
    return reporter is not None and reporter.run.stop_reason is not None


def _is_at(interval: Interval, state: TrainingState) -> bool:
    return state.ends_epoch if interval == "epoch" else interval > 0 and state.step % interval == 0


def _passed(minutes: float | None, seconds: float) -> bool:
    return minutes is not None and seconds >= 60 * minutes
