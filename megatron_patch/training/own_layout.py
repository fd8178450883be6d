"""The layout of a run that was given none: data parallelism alone, or the plan's first where that would not fit."""

import math
from dataclasses import replace
from typing import Any

import torch

from megatron_patch.config.schema import Config
from megatron_patch.data.datasets.mixture import Data
from megatron_patch.models.common.planning import plan_layout
from megatron_patch.planning.advice import typed_keys
from megatron_patch.planning.cards import USUAL_CARD, Card, known_card
from megatron_patch.planning.choosing import Planner
from megatron_patch.planning.job import Job, with_keys
from megatron_patch.planning.keys import LAYOUT_KEYS
from megatron_patch.planning.memory import GIB
from megatron_patch.planning.workload import Workload, survey
from megatron_patch.runtime.process import gpu_count
from megatron_patch.tasks.base import Task


def card_for(config: Config, device: str, named: Card | None = None) -> Card:
    """The one that is named, or else this machine's, under the runtime keys. A CPU's memory has no limit."""
    card = named or USUAL_CARD
    if device == "cpu":
        card = replace(card, memory=math.inf)
    elif not named and gpu_count():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        card = known_card(gpu.name) or replace(card, name=f"{gpu.name}, taken to be as fast as an {card.name}")
        card = replace(card, memory=round(gpu.total_memory / GIB - 0.5, 1))  # less what its context takes
    runtime = config.runtime
    return replace(card, memory=runtime.memory_gib or card.memory, tflops=runtime.peak_tflops or card.tflops)


def overflows(task: Task, card: Card, device: str, ranks: int) -> bool:
    """In the layout of its keys. A batch that is too small for that does not count: the user should hear of it."""
    if ranks == 1 or card.memory == math.inf:
        return False
    train, parallel = task.config.train, task.config.parallel
    rows = math.lcm(train.global_batch_size, ranks // parallel.replica_size * (train.micro_batch_size or 1))
    config = with_keys(task.config, {"train.global_batch_size": rows})
    layout = plan_layout(config, task.source.architecture, device, ranks)
    job = Job(task.source, config, task, Workload([]))
    return not all(job.dearest_peak(config, layout, rank, card.memory * GIB)[0].fits for rank in range(layout.pipeline))


def choose_layout(task: Task, data: Data, card: Card, device: str, ranks: int) -> tuple[dict[str, Any], str]:
    """Its keys, and a line that says so. If nothing fits by the estimate, the run tries the layout that it has."""
    job = Job(task.source, task.config, task, survey(task, data))
    was = "Data parallelism alone" if task.config.parallel.fewest_ranks == 1 else "The last start's layout"
    lack = f"{was} would not fit into {card.memory:.4g} GiB"
    if not (fastest := Planner(job, card, device, ranks, LAYOUT_KEYS).fastest(1)):
        return {}, f"warning: {lack}, nor would any other. `megatron-patch plan` with these keys says what would."
    (best,) = fastest
    return {key: best.config[key] for key in LAYOUT_KEYS}, f"{lack}, so the plan chose: {typed_keys(best)}"
