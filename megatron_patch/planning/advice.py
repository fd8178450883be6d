"""What else would fit or be faster. Nothing is advised that has not been planned."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from megatron_patch.config.keys import as_typed
from megatron_patch.errors import UserError
from megatron_patch.models.tuning.lora import add_adapter
from megatron_patch.planning.choosing import Planner
from megatron_patch.planning.job import Job
from megatron_patch.planning.keys import DEFAULTS, TRIED_KEYS
from megatron_patch.planning.options import Option

GPU_COUNTS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048)
SHORTEST_ROW, LORA_RANK = 256, 16
WORTH_SAYING = 1.1  #: times as fast


def remedies(planner: Planner) -> list[str]:
    """For a job that does not fit. Each would do by itself."""
    (opened, given), found = _opened(planner), []
    if given and (option := _first(planner, opened)):
        return [f"Leave out {', '.join(given)}. Then this fits: {typed_keys(option)}"]
    also = f", without {', '.join(given)}" if given else ""
    for gpus in (count for count in GPU_COUNTS if count > planner.ranks):
        if option := _first(planner, opened, gpus):
            found.append(f"{gpus} GPUs{also}: {typed_keys(option)}")
            break
    for key, changed in _lighter_jobs(opened):
        if not any(line.startswith(key) for line in found) and (option := _first(planner, changed)):
            found.append(f"{key}={changed.config[key]}, which changes what is learnt{also}: {typed_keys(option)}")
    return found or [
        f"Neither {GPU_COUNTS[-1]:,} GPUs, nor LoRA, nor data.seq_length={SHORTEST_ROW} would do by itself."
    ]


def faster_ways(planner: Planner, best: Option) -> list[str]:
    """Where the user's keys, or a global batch that is smaller than the GPUs, hold a job back."""
    (opened, given), lines = _opened(planner), []
    if given and (option := _first(planner, opened)) and best.step_seconds > WORTH_SAYING * option.step_seconds:
        gain = best.step_seconds / option.step_seconds
        lines.append(f"Without {', '.join(given)}, this would be {gain:.1f} times as fast: {typed_keys(option)}")
    size = planner.job.config.train.global_batch_size
    if size % planner.ranks:
        larger = planner.ranks * math.ceil(size / planner.ranks)
        option = _first(planner, planner.job.changed({"train.global_batch_size": larger}), free=planner.free)
        if option and (gain := larger / size * best.step_seconds / option.step_seconds) > WORTH_SAYING:
            lines.append(
                f"train.global_batch_size={size} allows at most {math.gcd(size, planner.ranks)} copies of the model. "
                f"With {larger}, rows would train {gain:.1f} times as fast, but that changes what is learnt."
            )
    return lines


def typed_keys(option: Option) -> str:
    """Those that differ from their defaults."""
    typed = [f"{key}={as_typed(value)}" for key, value in option.keys.items() if value != DEFAULTS[key]]
    return " ".join(typed) or "data parallelism alone, which needs no key"


def _opened(planner: Planner) -> tuple[Job, list[str]]:
    """The job without the keys that hold its plan fixed, and those."""
    given = [key for key in TRIED_KEYS if key not in planner.free]
    return planner.job.changed({key: DEFAULTS[key] for key in given}) if given else planner.job, given


def _lighter_jobs(job: Job) -> Iterator[tuple[str, Job]]:
    if not job.source.adapter:
        adapted = job.changed({"lora.rank": LORA_RANK})
        with suppress(UserError):
            yield "lora.rank", replace(adapted, source=add_adapter(job.source, adapted.config))
    length = job.config.data.seq_length
    while (length := length // 2) >= SHORTEST_ROW:
        yield "data.seq_length", job.changed({"data.seq_length": length})


def _first(planner: Planner, job: Job, gpus: int | None = None, free: Collection[str] = TRIED_KEYS) -> Option | None:
    try:
        return next(iter(Planner(job, planner.card, planner.device, gpus or planner.ranks, free).fastest(1)), None)
    except UserError:  # the change does not go with the other keys
        return None
