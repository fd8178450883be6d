"""From the one rank of a replica that reads data to all of its ranks."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from megatron_patch.models.common.attention import to_device
from megatron_patch.runtime.groups import Groups, on_first_rank
from megatron_patch.tasks.base import MicroBatch, Task


def share_batches(task: Task, batches: Iterable[Any], groups: Groups) -> list[MicroBatch]:
    """`batches` matter only on the reading rank."""
    own = [task.micro_batch(batch) for batch in batches] if groups.reads_data else []
    outlines = on_first_rank(
        groups.replica,
        lambda: [replace(each, pixels={name: p.to("meta") for name, p in each.pixels.items()}) for each in own],
    )
    if groups.megatron.pp.rank() > 0:
        return [replace(outline, pixels={}) for outline in outlines]
    shared = []
    for index, outline in enumerate(outlines):
        if groups.reads_data:
            pixels = {name: to_device(tensor, groups.device) for name, tensor in own[index].pixels.items()}
        else:
            pixels = {name: torch.empty_like(tensor, device=groups.device) for name, tensor in outline.pixels.items()}
        if groups.megatron.tp_cp.size() > 1:
            for tensor in pixels.values():
                dist.broadcast(tensor, group=groups.megatron.tp_cp, group_src=0)
        shared.append(replace(outline, pixels=pixels))
    return shared
