"""A mixture of experts with one more, which every token meets. Tensor parallelism splits it like any dense MLP."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_patch.models.common.experts import ExpertLayer, Routing


class ExpertLayerWithShared(ExpertLayer):
    """Megatron's shared expert has its gate as a bare weight, which could take no adapter."""

    def __init__(self, config: Any, device: str, mlp: Callable[..., torch.nn.Module], **options: Any) -> None:
        super().__init__(config, device, **options)
        self.shared = mlp(config=config, ffn_hidden_size=config.ffn_hidden_size, **options)
        self.linear_gate = torch.nn.Linear(config.hidden_size, 1, bias=False, dtype=config.params_dtype)
        self.linear_gate.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor, routing: Routing | None = None, rows: Tensor | None = None) -> Tensor:
        routed = super().forward(hidden, routing, rows)
        hidden = hidden if rows is None else hidden.index_select(0, rows)
        return torch.addcmul(routed, self.shared(hidden)[0], self.linear_gate(hidden).sigmoid())
