"""The training loop."""

import signal
import time

from megatron_patch.runtime.signals import StopRequest
from megatron_patch.training.measuring import highest
from megatron_patch.training.reporting import Reporter
from megatron_patch.training.trainer import Trainer


def run_loop(trainer: Trainer, reporter: Reporter | None, started_at: float) -> str | None:
    """Returns None when the run is complete, or else what stopped it. Either way its last step is saved."""
    run, stop = trainer.config.run, StopRequest()
    eval_every = run.save_every if run.eval_every is None else run.eval_every
    saved_at = time.monotonic()

    def evaluate() -> None:
        if (metrics := trainer.evaluate()) and reporter:
            reporter.evaluation(metrics)

    if run.eval_first and trainer.state.step == 0:
        evaluate()
    while trainer.state.step < trainer.total_steps:
        metrics = trainer.step()
        if reporter:
            reporter.training_step(metrics, trainer.total_steps)
        trainer.saver.check()
        step, last, now = trainer.state.step, trainer.state.step >= trainer.total_steps, time.monotonic()
        # Clocks and signals differ between ranks, so they agree on them.
        signalled, running, unsaved = highest([stop.signal_number, now - started_at, now - saved_at], trainer.groups)
        out_of_time = _passed(run.time_limit_minutes, running)
        stopping = not last and (signalled or out_of_time)
        if not signalled and (last or _every(eval_every, step)):  # after a signal there may be only seconds left
            evaluate()
        if last or stopping or _every(run.save_every, step) or _passed(run.save_minutes, unsaved):
            trainer.save()
            saved_at = time.monotonic()
        if stopping:
            return signal.Signals(int(signalled)).name if signalled else "run.time_limit_minutes"
    return None


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0


def _passed(minutes: float | None, seconds: float) -> bool:
    return minutes is not None and seconds >= 60 * minutes
