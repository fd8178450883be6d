"""The projector between a tower and its decoder."""

from dataclasses import replace
from typing import Any

from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megatron_patch.models.common.architecture import TowerShape
from megatron_patch.models.common.norm import build_norm
from megatron_patch.models.common.stack import linear_layers, stack_config
from megatron_patch.runtime.groups import Groups


class Merger(MegatronModule):
    """Turns each square of patches into one token of the decoder's width: a norm, then two layers with a GELU."""

    def __init__(self, shape: TowerShape, groups: Groups, tp_group: Any, *, norm_squares: bool = False) -> None:
        """The norm is of the kind that `shape` names, over each patch or, with `norm_squares`, over each square."""
        sizes = replace(shape, hidden=shape.out_hidden, gated=False, activation="gelu")
        parallel = {"tensor_model_parallel_size": tp_group.size(), "sequence_parallel": False}
        inner = shape.projector_hidden
        super().__init__(stack_config(sizes, groups.layout, ffn_hidden_size=inner, **parallel))
        self.tp_group, self.width = tp_group, shape.merged_hidden
        self.norm_width = self.width if norm_squares else shape.hidden
        self.norm = build_norm(self.config, self.norm_width, shape.norm_eps)
        linears = MLPSubmodules(*linear_layers(groups.layout))
        self.mlp = MLP(self.config, linears, input_size=self.width, ffn_hidden_size=inner, tp_group=tp_group)

    def forward(self, patches: Tensor) -> Tensor:
        """[patches, hidden], square by square -> [tokens, out_hidden]"""
        output, bias = self.mlp(self.norm(patches.reshape(-1, self.norm_width)).view(-1, 1, self.width))
        return output[:, 0] + bias
