"""Code that follows a run: the interface, the built-in callbacks, and the way to those of a Python caller."""

import multiprocessing
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from megatron_patch.errors import UserError
from megatron_patch.registry import CALLBACKS


@dataclass
class Run:
    """What a callback knows of the run."""

    dir: Path
    id: str  #: the same after a resume
    keys: dict[str, Any]  #: every dotted key, with its value
    step: int  #: the last one that was taken
    total_steps: int  #: an estimate, if samples are packed or skipped
    stop_reason: str | None = None
    export: Path | None = None  #: set at the end, if the run is complete
    best_by: str | None = None  #: the measure whose highest value marks the best evaluation; else the lowest loss

    def stop(self, reason: str) -> None:
        """Ends the run at this step, as if that were its last: it is saved, evaluated and exported."""
        self.stop_reason = reason


class Callback:
    """Override what you need. The methods run once for the whole run, not on each rank, and the run waits for them."""

    def is_wanted(self, run: Run) -> bool:
        """Whether it follows this run at all."""
        return True

    def on_start(self, run: Run) -> None:
        """Before the first step of each start. After a resume, `run.step` is the checkpoint's."""

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        """`metrics` is the step's line of metrics.jsonl."""

    def on_evaluation(self, run: Run, metrics: dict[str, Any]) -> None:
        """`metrics` is the evaluation's line of metrics.jsonl."""

    def on_save(self, run: Run, checkpoint: Path) -> None:
        """Once the checkpoint is whole on disk, which may be some steps after it was begun."""

    def on_end(self, run: Run) -> None:
        """After the export, or after a signal, the time limit or an error has stopped the run."""


def wanted_callbacks(run: Run, given: Sequence[Callback] = ()) -> list[Callback]:
    callbacks = [*(make() for make in CALLBACKS.values()), *given]
    return [callback for callback in callbacks if callback.is_wanted(run)]


class TensorBoard(Callback):
    def is_wanted(self, run: Run) -> bool:
        return run.keys["run.tensorboard"]

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        taken_again = run.step + 1 if run.step else 0
        self._writer = SummaryWriter(str(run.dir / "tensorboard"), purge_step=taken_again)

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        for name, value in _numbers(metrics).items():
            if name != "step":
                self._writer.add_scalar(name, value, run.step)

    on_evaluation = on_step

    def on_end(self, run: Run) -> None:
        self._writer.close()


class WeightsAndBiases(Callback):
    def is_wanted(self, run: Run) -> bool:
        return bool(run.keys["run.wandb_project"])

    def on_start(self, run: Run) -> None:
        import wandb

        project = run.keys["run.wandb_project"]
        self._session = wandb.init(project=project, id=run.id, resume="allow", dir=run.dir, config=run.keys)
        # Our own axis: W&B's counter cannot go back to the step that a run resumes from.
        self._session.define_metric("*", step_metric="step")

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        self._session.log(_numbers(metrics))

    on_evaluation = on_step

    def on_end(self, run: Run) -> None:
        self._session.finish()


def check_wandb_login() -> None:
    """`wandb.init` would find out only after the weights have loaded."""
    import wandb

    try:
        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login(verify=True)
    except wandb.Error as error:
        raise UserError(
            f"run.wandb_project is set, but logging in to Weights & Biases failed: {str(error).strip().rstrip('.')}. "
            "Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline."
        ) from None


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    for name, dataset in metrics.get("datasets", {}).items():
        numbers |= {
            f"{kind}/{name}": dataset[kind] for kind in ("loss", "eval_loss", "tokens") if dataset.get(kind) is not None
        }
    return numbers


class _Relay(Callback):
    """On rank 0, it sends each event to the process that started the ranks, and waits for the answer."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def on_start(self, run: Run) -> None:
        self._send("on_start", run)

    def on_step(self, run: Run, metrics: dict[str, Any]) -> None:
        self._send("on_step", run, metrics)

    def on_evaluation(self, run: Run, metrics: dict[str, Any]) -> None:
        self._send("on_evaluation", run, metrics)

    def on_save(self, run: Run, checkpoint: Path) -> None:
        self._send("on_save", run, checkpoint)

    def on_end(self, run: Run) -> None:
        self._send("on_end", run)

    def _send(self, event: str, run: Run, *arguments: object) -> None:
        self._connection.send((event, run, arguments))
        run.stop_reason, failed = self._connection.recv()
        if failed and event != "on_end":
            raise UserError(f"A callback failed in {event}.")


@contextmanager
def relayed(callbacks: Sequence[Callback]) -> Iterator[list[Callback]]:
    """What the ranks get in place of `callbacks`, whose state the caller can then see. Their errors are raised here."""
    if not callbacks:
        yield []
        return
    ours, theirs = multiprocessing.Pipe()
    errors: list[Exception] = []
    wanted: list[Callback] = []

    def serve() -> None:
        with suppress(EOFError, OSError):
            while message := ours.recv():
                event, run, arguments = message
                try:
                    if event == "on_start":
                        wanted.extend(callback for callback in callbacks if callback.is_wanted(run))
                    for callback in wanted:
                        getattr(callback, event)(run, *arguments)
                except Exception as error:
                    errors.append(error)
                ours.send((run.stop_reason, bool(errors)))

    threading.Thread(target=serve, daemon=True).start()
    try:
        yield [_Relay(theirs)]
    except UserError:
        if not errors:
            raise
    finally:
        theirs.send(None)
    if errors:
        raise errors[0]
