"""The samples of a step that its run has not recorded, planned again from the checkpoint before it."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.manifest import saved_checkpoints
from megatron_patch.errors import UserError
from megatron_patch.inspection.stored_run import StoredRun
from megatron_patch.runtime.process import select_device
from megatron_patch.training.state import read_state
from megatron_patch.training.step_samples import StepSamples, samples_of

MOST_SAMPLES = 20_000  #: that are tokenised again on the way to the step


def replay_step(run_dir: Path, step: int, lines: Mapping[int, dict[str, Any]], settings: Sequence[str]) -> StepSamples:
    """`lines` are the run's metrics by step, which the result must agree with."""
    run, (start, streams) = StoredRun(run_dir, settings), _position_before(run_dir, step)
    refusal = f"{run_dir} has no record of the samples of step {step}, as earlier releases kept none, and"
    if not all(each in lines for each in range(start + 1, step)):
        raise UserError(f"{refusal} it has neither a checkpoint before that step nor all the steps from the first.")
    counts = [lines[each]["samples"] for each in range(start + 1, step)]
    if sum(counts) > MOST_SAMPLES:
        raise UserError(
            f"{refusal} its last known place in the data, at step {start}, lies {sum(counts):,} samples before it. "
            f"At most {MOST_SAMPLES:,} are gone through again."
        )
    select_device("cpu")
    from megatron_patch.models.start import open_model  # these import Megatron
    from megatron_patch.tasks.base import make_task

    task = make_task(open_model(str(run_dir)), run.config)
    with closing(task.loader(run.training_data(), 0, 1)) as loader:
        if streams:
            try:
                loader.load_state_dict(streams)
            except UserError:
                raise run.other_data() from None
        passed, found = loader.pass_over(len(counts)), loader.next_step()
    micro_batches = list(map(task.micro_batch, found.batches))
    sizes = found.samples, sum(each.tokens for each in micro_batches), sum(each.labelled for each in micro_batches)
    if passed != counts or sizes != tuple(lines[step][name] for name in ("samples", "tokens", "labelled_tokens")):
        raise UserError(f"{refusal} its data and keys now give other steps than its metrics tell of.")
    samples = samples_of((origin for origins in found.origins for origin in origins), {})
    return StepSamples(step, loader.fingerprint, samples, step in run.config.train.skip_steps)


def _position_before(run_dir: Path, step: int) -> tuple[int, dict[int, bytes]]:
    for at, checkpoint in reversed(saved_checkpoints(run_dir).items()):
        with suppress(UserError):
            if at < step:
                return at, {int(stream): place.encode() for stream, place in read_state(checkpoint).streams.items()}
    return 0, {}
