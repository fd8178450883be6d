"""What else would fit or be faster. Nothing is advised that has not been planned."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from megatron_patch.config.keys import as_typed
from megatron_patch.errors import UserError
from megatron_patch.models.tuning.lora import add_adapter
from megatron_patch.planning.choosing import Planner
from megatron_patch.planning.job import Job
from megatron_patch.planning.keys import DEFAULTS, TRIED_KEYS
from megatron_patch.planning.options import Option
from megatron_patch.planning.workload import full_rows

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
    adapted = _adapted(opened)
    lighter = [_first_lighter(planner, opened, jobs) for jobs in (adapted, _shortened(opened))]
    if adapted and not any(lighter):
        lighter = [_first_lighter(planner, opened, _shortened(adapted[0]))]
    found += [
        f"{keys}, which changes what is learnt{also}: {typed_keys(option)}" for keys, option in filter(None, lighter)
    ]
    return found or [f"None that was tried: up to {GPU_COUNTS[-1]:,} GPUs, LoRA, and rows of {SHORTEST_ROW} tokens."]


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


def _adapted(job: Job) -> list[Job]:
    """With LoRA, if it has none and can take it."""
    if not job.source.adapter:
        adapted = job.changed({"lora.rank": LORA_RANK})
        with suppress(UserError):
            return [replace(adapted, source=add_adapter(job.source, adapted.config))]
    return []


def _shortened(job: Job) -> Iterator[Job]:
    length = job.config.data.seq_length
    while (length := length // 2) >= SHORTEST_ROW:
        shorter = job.changed({"data.seq_length": length})
        yield replace(shorter, workload=full_rows(job.source, shorter.config, job.task))


def _first_lighter(planner: Planner, asked: Job, jobs: Iterable[Job]) -> tuple[str, Option] | None:
    """The first that fits, after the keys in which it differs."""
    for job in jobs:
        if option := _first(planner, job):
            keys = [key for key in ("lora.rank", "data.seq_length") if job.config[key] != asked.config[key]]
            return " ".join(f"{key}={job.config[key]}" for key in keys), option
    return None


def _first(planner: Planner, job: Job, gpus: int | None = None, free: Collection[str] = TRIED_KEYS) -> Option | None:
    try:
        return next(iter(Planner(job, planner.card, planner.device, gpus or planner.ranks, free).fastest(1)), None)
    except UserError:  # the change does not go with the other keys
        return None
