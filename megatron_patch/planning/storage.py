"""The disk space of a run, and the host memory that its saves take."""

import math
from dataclasses import replace

import torch

from megatron_patch.models.conversion import exact_types
from megatron_patch.planning.job import Job

TRAINED_BYTES = 12  #: in a checkpoint: the value and Adam's two moments, in fp32


def describe_storage(job: Job, precision: str, saves: float, shards: float | None) -> list[str]:
    """`saves` are those of the whole run, and `shards` the bytes that it has yet to write of them, if that is known."""
    source, config, trained = job.source, job.config, job.trained.total()
    types = source.tensor_types
    if config.model.init == "pretrained" and source.config.dtype is None and set(types.values()) == {"float32"}:
        types = dict.fromkeys(types, "bfloat16")  # as releases are, whose config.json may not say so
    exact = exact_types(replace(source, tensor_types=types))
    narrow = {key for key, own in exact.items() if own == torch.bfloat16 and precision == "bf16"}
    carried = sum(source.carried.outline(name).nbytes for name in source.carried.tensors)
    resting = job.entries.keys() - job.tuning.trained
    frozen = carried + sum((2 if key in narrow else 4) * job.entries[key] for key in resting)
    # Every other checkpoint links to the same files for a reference, and for the frozen weights beside an adapter.
    linked = 4 * trained * job.task.has_reference + (frozen if source.adapter else 0)
    whole = TRAINED_BYTES * trained + linked + (0 if source.adapter else frozen)

    keep = config.run.keep
    count = math.ceil(min(saves, math.inf if keep == "all" else keep + 2, 10**9))
    checkpoints = count * (whole - linked) + min(count, 2) * linked
    shapes = {name: shape for rule in source.mapping.rules for name, shape in rule.sources.items()}
    export = sum(math.prod(shape) * (4 if types.get(name) == "float32" else 2) for name, shape in shapes.items())
    export += carried + (4 * trained if source.adapter else 0)

    which = f"run.keep={keep}, the best and one being written" if count < saves else "all that it saves"
    held = f"{_size(checkpoints)} for {count:,} checkpoint(s) of {_size(whole)} ({which})"
    if keep == "all" and saves == math.inf:
        checkpoints, held = 0, f"and {_size(whole)} more for each checkpoint (run.keep=all)"
    of_shards = [f"{_size(shards)} for shards"] if shards else []
    parts = [f"{_size(export)} for the export", *of_shards, held]
    unknown = " Shards of annotations take as much as their media." if shards is None else ""
    lines = [f"Disk: up to {_size(checkpoints + export + (shards or 0))}: {', '.join(parts)}.{unknown}"]
    if config.run.background_save:
        lines.append(f"Host memory: a save holds {_size(whole)} over all nodes. run.background_save=false spares it.")
    return lines


def _size(count: float) -> str:
    power = min(max(int(math.log10(max(count, 1))) // 3, 1), 5)
    value = count / 1000**power
    return f"{value:,.{0 if value >= 10 else 1}f} {' kMGTP'[power]}B"
