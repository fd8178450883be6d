"""What else would fit or be faster. Nothing is advised that has not been planned."""

import bisect
import math
from collections.abc import Collection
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
    if found := without_given_keys(planner):
        return found
    job, given = _opened(planner)
    also = f", without {', '.join(given)}" if given else ""
    more = (count for count in GPU_COUNTS if count > planner.ranks and _fits(planner, job, count))
    if gpus := next(more, None):
        found.append(f"--gpus {gpus}{also}")
    for lighter in _lighter(planner, job):
        changed = [key for key in ("lora.rank", "data.seq_length") if lighter.config[key] != job.config[key]]
        keys = " ".join(f"{key}={lighter.config[key]}" for key in changed)
        found.append(f"{keys}, which changes what is learnt{also}")
    return found or [f"None that was tried: up to {GPU_COUNTS[-1]:,} GPUs, LoRA, and rows of {SHORTEST_ROW} tokens."]


def without_given_keys(planner: Planner) -> list[str]:
    """Where only the user's layout, micro-batch size or recomputation stands in the way."""
    job, given = _opened(planner)
    if given and _fits(planner, job) and (option := _first(planner, job)):
        return [f"Leave out {', '.join(given)}. Then this fits: {typed_keys(option, given)}"]
    return []


def faster_ways(planner: Planner, best: Option) -> list[str]:
    """Where the user's keys, or a global batch that is smaller than the GPUs, hold a job back."""
    opened, given = _opened(planner)
    lines = []
    if given and (option := _first(planner, opened)) and best.step_seconds > WORTH_SAYING * option.step_seconds:
        gain, keys = best.step_seconds / option.step_seconds, typed_keys(option, given)
        lines.append(f"Without {', '.join(given)}, this would be {gain:.1f} times as fast: {keys}")
    size = planner.job.config.train.global_batch_size
    if size % planner.ranks:
        larger = planner.ranks * math.ceil(size / planner.ranks)
        option = _first(planner, planner.job.changed({"train.global_batch_size": larger}), free=planner.free)
        if option and (gain := larger / size * best.step_seconds / option.step_seconds) > WORTH_SAYING:
            lines.append(
                f"train.global_batch_size={size} limits data parallelism to {math.gcd(size, planner.ranks)}. "
                f"With {larger}, rows would train {gain:.1f} times as fast, but that changes what is learnt."
            )
    return lines


def typed_keys(option: Option, replaced: Collection[str] = ()) -> str:
    """Those that differ from their defaults, and the `replaced` ones, so that they override a recipe's."""
    keys = {key: value for key, value in option.keys.items() if value != DEFAULTS[key] or key in replaced}
    typed = " ".join(f"{key}={as_typed(value)}" for key, value in keys.items())
    return typed or "data parallelism alone, which needs no key"


def _opened(planner: Planner) -> tuple[Job, list[str]]:
    """The job without the keys that hold its plan fixed, and those."""
    given = [key for key in TRIED_KEYS if key not in planner.free]
    return planner.job.changed({key: DEFAULTS[key] for key in given}) if given else planner.job, given


def _lighter(planner: Planner, job: Job) -> list[Job]:
    """Those that fit: with LoRA, with shorter rows, or with both where neither is enough."""
    adapted = _adapted(job)
    if adapted and _fits(planner, adapted):
        return [adapted, *_shortened(planner, job)]
    return _shortened(planner, job) or (_shortened(planner, adapted) if adapted else [])


def _adapted(job: Job) -> Job | None:
    """With LoRA, if it has none and can take it."""
    if not job.source.adapter:
        adapted = job.changed({"lora.rank": LORA_RANK})
        with suppress(UserError):
            return replace(adapted, source=add_adapter(job.source, adapted.config))
    return None


def _shortened(planner: Planner, job: Job) -> list[Job]:
    """With its rows halved as often as it takes to fit, if any length does."""

    def halved(times: int) -> Job:
        shorter = job.changed({"data.seq_length": job.config.data.seq_length // 2**times})
        return replace(shorter, workload=full_rows(job.source, shorter.config, job.task))

    halvings = range(1, (job.config.data.seq_length // SHORTEST_ROW).bit_length())
    first = bisect.bisect_left(halvings, True, key=lambda times: _fits(planner, halved(times)))
    return [halved(halvings[first])] if first < len(halvings) else []


def _fits(planner: Planner, job: Job, gpus: int | None = None) -> bool:
    return _first(planner, job, gpus, frugal=True) is not None


def _first(
    planner: Planner, job: Job, gpus: int | None = None, free: Collection[str] = TRIED_KEYS, frugal: bool = False
) -> Option | None:
    try:
        other = Planner(job, planner.card, planner.device, gpus or planner.ranks, free, frugal)
        return next(iter(other.fastest(1)), None)
    except UserError:  # the change does not go with the other keys
        return None
