"""The training loop."""

import signal
import time

from megatron_patch.runtime.groups import on_first_rank
from megatron_patch.runtime.signals import StopRequest
from megatron_patch.training.measuring import highest
from megatron_patch.training.reporting import Reporter
from megatron_patch.training.trainer import Trainer


def run_loop(trainer: Trainer, reporter: Reporter | None, stop: StopRequest, started_at: float) -> str | None:
    """Returns None when the run is complete, or else what stopped it. Either way its last step is saved."""
    run, saved_at = trainer.config.run, time.monotonic()
    eval_every = run.save_every if run.eval_every is None else run.eval_every
    evaluated = on_first_rank(trainer.groups.everyone, lambda: reporter.evaluated_steps if reporter else set())
    while True:
        # After the step's save, so that a long or failing evaluation loses nothing. A resumed run makes up for it.
        step = trainer.state.step
        due = run.eval_first if step == 0 else trainer.finished or _every(eval_every, step)
        if due and step not in evaluated and (metrics := trainer.evaluate()) and reporter:
            reporter.evaluation(metrics)
        if trainer.finished:
            return None

        metrics = trainer.step()
        if reporter:
            reporter.training_step(metrics, trainer.total_steps)
        trainer.saver.check()

        now = time.monotonic()  # clocks and signals differ between ranks, so they agree on them
        signalled, running, unsaved = highest([stop.signal_number, now - started_at, now - saved_at], trainer.groups)
        stopping = not trainer.finished and (signalled or _passed(run.time_limit_minutes, running))
        if trainer.finished or stopping or _every(run.save_every, step + 1) or _passed(run.save_minutes, unsaved):
            trainer.save()
            saved_at = time.monotonic()
        if stopping:
            return signal.Signals(int(signalled)).name if signalled else "run.time_limit_minutes"


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


def _passed(minutes: float | None, seconds: float) -> bool:
    return minutes is not None and seconds >= 60 * minutes
