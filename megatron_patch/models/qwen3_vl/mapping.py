"""Qwen3-VL's tensors. It is released under the names that it has in memory."""

from collections.abc import Iterator
from dataclasses import replace

from megatron_patch.checkpoint.mapping import Rule, rename
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.mapping import Mapping, merger_rules, renamed, stack_rules
from megatron_patch.models.decoders import QWEN3
from megatron_patch.models.qwen2_vl import mapping as qwen2_vl
from megatron_patch.models.qwen3_vl.config import DeepStackShape

TOWER_LAYER = replace(qwen2_vl.TOWER_LAYER, mlp_input=("mlp.linear_fc1",), mlp_output="mlp.linear_fc2")
MERGER = ("norm", "linear_fc1", "linear_fc2")


def build_mapping(architecture: Architecture) -> Mapping:
    assert isinstance(architecture.tower, DeepStackShape)
    rules = renamed([*_tower_rules(architecture.tower), *QWEN3.rules(architecture.decoder)], qwen2_vl.live_name)
    return Mapping(rules, qwen2_vl.live_name(QWEN3.embedding), str)


def _tower_rules(tower: DeepStackShape) -> Iterator[Rule]:
    kernel = (tower.hidden, tower.channels, tower.temporal_patch, tower.patch, tower.patch)
    yield rename("tower.patch_embedding.weight", "visual.patch_embed.proj.weight", kernel)
    yield rename("tower.patch_embedding.bias", "visual.patch_embed.proj.bias", (tower.hidden,))
    yield rename("tower.positions.weight", "visual.pos_embed.weight", (tower.table_side**2, tower.hidden))
    yield from stack_rules("tower.blocks", "visual.blocks", tower, TOWER_LAYER)
    yield from merger_rules("tower.projector", "visual.merger", MERGER, tower)
    for n in range(len(tower.taps)):
        name = f"visual.deepstack_merger_list.{n}"
        yield from merger_rules(f"tower.projector.deepstack_{n}", name, MERGER, tower, norm_squares=True)
