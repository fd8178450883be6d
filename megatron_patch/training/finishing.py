"""The end of a complete run: its export, and a summary of how it went."""

import logging
import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import DamagedCheckpointError, checkpoint_path
from megatron_patch.checkpoint.runs import exported_step, read_metrics
from megatron_patch.config.schema import Config, RunConfig
from megatron_patch.errors import UserError
from megatron_patch.files import free_path
from megatron_patch.models.conversion import write_huggingface
from megatron_patch.models.locate import locate
from megatron_patch.models.source import ModelSource, read_model
from megatron_patch.models.tuning.peft_export import serving_note, write_adapter
from megatron_patch.training.callbacks import Run, wanted_callbacks
from megatron_patch.training.lineage import evaluations
from megatron_patch.training.reporting import RunLog
from megatron_patch.training.run_folder import RunFolder
from megatron_patch.training.saving import best_line, best_step
from megatron_patch.training.starts import Ending, read_ending
from megatron_patch.training.state import read_state

logger = logging.getLogger(__name__)


def finish_alone(config: Config) -> None:
    """For a run whose training has ended, without ranks. Its callbacks hear of it as of a start that takes no step."""
    run_dir = Path(config.run.dir)
    with ExitStack() as stack:
        log = stack.enter_context(RunLog().listening())
        folder = stack.enter_context(RunFolder(run_dir).held())
        if not (ending := read_ending(run_dir)):
            raise UserError(f"{run_dir} has been started again. Export it when its training has ended.")
        log.open(run_dir)
        run = Run(run_dir, folder.run_id, config.flat(), ending.step, ending.step, best_by=ending.best_by)
        for callback in wanted_callbacks(run):
            callback.on_start(run)
            stack.callback(callback.on_end, run)
        finish(folder, config.run, ending, trained=True)
        run.export = run_dir / "hf"


def finish(folder: RunFolder, config: RunConfig, ending: Ending, trained: bool) -> bool:
    """On rank 0. An export that is whole is left as it is. Returns whether it wrote one."""
    step, chosen = ending.step, exported_step(folder.path)
    if (chosen is None or trained) and config.export == "best":  # run.patience may have ended it before a step
        chosen = best_step(folder.path, ending.best_by)
    chosen = step if chosen is None else chosen
    exports = ["hf", "adapter"] if ending.has_adapter else ["hf"]
    if missing := [name for name in exports if not folder.has_export(name, chosen)]:
        source = _open_checked(checkpoint_path(folder.path, chosen), is_last=chosen == step)
        writers: dict[str, Callable[[Path], None]] = {
            "hf": partial(write_huggingface, source),
            "adapter": partial(write_adapter, source, final=folder.path / "adapter"),
        }
        folder.export(chosen, step, {name: writers[name] for name in missing})
        if "adapter" in missing and (note := serving_note(source)):
            logger.info(note)
    elif exported_step(folder.path) is None:  # it trained on, and the best is still the same
        folder.note(finished_step=step)
    for line in summary(read_metrics(folder.path), ending.best_by, chosen):
        logger.info(line)
    outcome = f"Finished at step {step}." if trained else f"Already complete at step {step}, so nothing was trained."
    better = _better_before_branch(folder.path, ending.best_by)
    which = "" if chosen == step else f" of step {chosen}, the best {'of this branch' if better else 'in validation'},"
    logger.info("%s The Hugging Face checkpoint%s is in %s", outcome, which, folder.path / "hf")
    if ending.has_adapter:
        logger.info("The adapter is in %s", folder.path / "adapter")
    if better:
        logger.info(better)
    return bool(missing)


def _better_before_branch(run_dir: Path, measure: str | None) -> str | None:
    best = best_line(evaluations(run_dir), measure)
    if not best or "run" not in best:
        return None
    origin, step, loss = (run_dir / best["run"]).resolve(), best["step"], best["eval_loss"]
    finding = f"The best in validation is step {step} of {origin}, with a loss of {loss:.4f}."
    checkpoint = checkpoint_path(origin, step)
    with suppress(UserError):
        if read_state(checkpoint).metrics.get("eval_loss", loss) == loss:  # or that step has been taken again
            words = map(str, (checkpoint, free_path(run_dir / f"hf-step-{step}")))
            return f"{finding} To export it, run: megatron-patch convert {shlex.join(words)}"
    return f"{finding} That folder has no checkpoint of it."


def summary(lines: list[dict[str, Any]], measure: str | None, exported: int) -> list[str]:
    steps = [line for line in lines if line.get("loss") is not None]
    evaluated = [line for line in lines if line.get("eval_loss") is not None]
    text = []
    if steps:
        text.append(_course("Training", "loss", steps, min(steps, key=lambda line: line["loss"])))
    if best := best_line(evaluated, measure):
        text.append(_course("Validation", "eval_loss", evaluated, best))
    judged, name = (evaluated, "eval_loss") if len(evaluated) > 1 else (steps, "loss")
    at_export = next((line for line in judged if line["step"] == exported), None)
    # One step's training loss is noisy, so only a large rise says anything.
    if at_export and at_export[name] > judged[0][name] * (1 if judged is evaluated else 3):
        text.append(f"The exported step {exported} has a higher loss than step {judged[0]['step']}. Try a lower rate.")
    return text


def _course(title: str, name: str, lines: list[dict[str, Any]], best: dict[str, Any]) -> str:
    marks = {"first": lines[0], "best": best, "last": lines[-1]}
    return f"{title} loss: " + ", ".join(f"{mark} {at[name]:.4f} (step {at['step']})" for mark, at in marks.items())


def _open_checked(checkpoint: Path, is_last: bool) -> ModelSource:
    try:
        location = locate(str(checkpoint), weights=True)
        assert location.manifest
        location.manifest.check(checkpoint)
    except DamagedCheckpointError as error:
        remedy = "Run the command again" if is_last else "Restore it, or export another with `convert`"
        raise UserError(f"{error} Nothing was exported. {remedy}.") from None
    if read_state(checkpoint).exploded:
        raise UserError(f"The loss of {checkpoint} has exploded, so it was not exported. Roll back, with a lower rate.")
    return read_model(location)
