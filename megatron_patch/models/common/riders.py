"""Features that ride below the hidden states, as further rows of the same tensor.

A pipeline stage back-propagates one tensor, and so does a recomputed layer. Whatever reached either of them by another
way would silently get no gradient. Top to bottom, the tensor holds the hidden states, one block of the same size for
each of the next layers to add to its output, and the rows that are carried to the last stage.
"""

from typing import Any

import torch
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor


class AddingLayer(TransformerLayer):
    """Adds the first block below its hidden states, if there is one, to its output, and passes the others on."""

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
        rows = options["packed_seq_params"].rows
        if len(hidden_states) == rows:
            return super().forward(hidden_states, *arguments, **options)
        hidden, addition, *later = hidden_states.split(rows)
        hidden, context = super().forward(hidden, *arguments, **options)
        return torch.cat([hidden + addition, *later]), context


def mount(hidden: Tensor, carried: Tensor) -> Tensor:
    """[rows, 1, hidden] and [carried rows, hidden] -> one tensor"""
    return torch.cat([hidden, carried[:, None]])


def dismount(both: Tensor, carried_rows: int) -> tuple[Tensor, Tensor]:
    hidden, carried = both.split([len(both) - carried_rows, carried_rows])
    return hidden, carried[:, 0]
