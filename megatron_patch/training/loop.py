"""The training loop."""

import time

from megatron_patch.config.schema import Interval
from megatron_patch.runtime.groups import on_first_rank
from megatron_patch.runtime.process import StopRequest
from megatron_patch.training.measuring import highest
from megatron_patch.training.reporting import Reporter
from megatron_patch.training.state import TrainingState
from megatron_patch.training.trainer import Trainer

OUT_OF_TIME = -1


def run_loop(trainer: Trainer, reporter: Reporter | None, stop: StopRequest, started_at: float) -> int:
    """Returns 0 if the run is complete, or else the signal that stopped it, or OUT_OF_TIME. Its last step is saved."""
    run, saved_at, by_the_clock = trainer.config.run, time.monotonic(), False
    evaluated = on_first_rank(trainer.groups.everyone, lambda: reporter.evaluated_steps if reporter else set())
    while True:
        # After the step's save, so that a long or failing evaluation loses nothing. A resumed run makes up for it.
        if trainer.state.step not in evaluated and _is_evaluation_due(trainer, by_the_clock):
            _evaluate(trainer, reporter)
        if trainer.finished:
            trainer.save()  # it is saved already, unless a callback ended the run after an evaluation
            return 0

        if signalled := trainer.wait_for_data(stop):
            trainer.save()
            return signalled
        metrics = trainer.step()
        if reporter:
            reporter.training_step(metrics, trainer.total_steps)
            reporter.saved(trainer.saver.newly_written())
        trainer.check_step()

        now = time.monotonic()  # clocks and signals differ between ranks, so they agree on them
        own = [stop.signal_number, _is_asked_to_stop(reporter), now - started_at, now - saved_at]
        signal, asked_to_stop, running, unsaved = highest(own, trainer.groups)
        trainer.ends_early = bool(asked_to_stop)
        stopping = not trainer.finished and (signal or _passed(run.time_limit_minutes, running))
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
