"""Carries a tuning plan out on a stage that has just been built."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_patch.checkpoint.distributed import placements
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.layers import Additions, LoraBranch, NewRows
from megatron_patch.models.tuning.plan import Tuning
from megatron_patch.models.tuning.rows import ROWS
from megatron_patch.runtime.groups import Groups


def apply_tuning(stage: Any, source: ModelSource, tuning: Tuning, groups: Groups) -> None:
    """Call it before Megatron wraps the stage, which gives buffers only to what trains."""
    placed, trained = placements([stage], groups.megatron.dp_cp), tuning.trained
    adapted = {host.key: host for key, (_, host) in tuning.added.items() if not key.startswith(ROWS)}
    additions: list[Any] = []
    in_tower: list[Any] = []  # its own, so that it knows whether it trains
    for parameter, blocks in placed.items():
        parameter.requires_grad_(blocks[0].key in trained)
    for module in stage.modules():
        blocks = placed.get(module._parameters.get("weight"), [])
        if blocks and ROWS + blocks[0].key in tuning.added:
            additions.append(
                _new_rows(stage, module, NewRows(ROWS + blocks[0].key, source.new_tokens, module.weight, groups))
            )
        elif blocks and blocks[0].key in adapted and source.adapter:
            branch = LoraBranch(module, blocks, adapted[blocks[0].key], source.adapter, groups)
            (in_tower if blocks[0].key.startswith("tower.") else additions).append(branch)
    for key, parameter in (item for addition in additions + in_tower for item in addition.by_key.items()):
        parameter.requires_grad_(key in trained)
    if in_tower:
        stage.tower.additions = Additions(in_tower)
    if additions:
        stage.additions = Additions(additions)
    if groups.layout.recompute != "none":
        learning = {tuning.host(key) for key in trained}
        for block in (module for module in stage.modules() if isinstance(module, TransformerBlock)):
            if any(placed[parameter][0].key in learning for parameter in block.parameters()):
                block.register_forward_pre_hook(_require_input_gradient, with_kwargs=True)


def sum_tied_rows(stages: list[Any], groups: Groups) -> None:
    """Adds up the gradients of the first and the last stage's copies, as Megatron does for a whole tied table."""
    for stage in stages:
        for parameter in stage.additions.parameters() if hasattr(stage, "additions") else ():
            if hasattr(parameter, "shared_embedding"):
                dist.all_reduce(parameter.main_grad, group=groups.megatron.embd)


def _new_rows(stage: Any, table: Any, rows: NewRows) -> NewRows:
    tied, in_head = stage.shape.tied, table is getattr(stage, "output_layer", None)
    if not in_head:
        table.register_forward_hook(rows.replace_lookups)
    if in_head or (tied and stage.post_process):
        stage.output_layer.learn_rows(rows.ids, rows)
    if tied and not (stage.pre_process and stage.post_process):
        # Megatron then splits both stages' copies alike over the data ranks, and counts only the first in the norm.
        parameter: Any = next(rows.parameters())
        parameter.shared_embedding = True
        if in_head:
            parameter.shared = True
    return rows


def _require_input_gradient(_: Any, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    """Recomputation runs backward only through inputs that want a gradient. Frozen ones would silently cut it off."""

    def wanting(hidden: torch.Tensor | None) -> torch.Tensor | None:
        cut_off = hidden is not None and torch.is_grad_enabled() and not hidden.requires_grad
        return hidden.detach().requires_grad_() if hidden is not None and cut_off else hidden

    if arguments:
        return (wanting(arguments[0]), *arguments[1:]), options
    return arguments, options | {"hidden_states": wanting(options["hidden_states"])}
