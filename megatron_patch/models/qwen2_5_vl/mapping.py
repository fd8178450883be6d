"""Qwen2.5-VL's tensors: Qwen2-VL's, with a gated MLP in the tower."""

from dataclasses import replace

from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.qwen2_vl import mapping as qwen2_vl

TOWER_LAYER = replace(qwen2_vl.TOWER_LAYER, mlp_input=("mlp.gate_proj", "mlp.up_proj"), mlp_output="mlp.down_proj")


def build_mapping(architecture: Architecture) -> Mapping:
    return qwen2_vl.build_mapping(architecture, TOWER_LAYER)
