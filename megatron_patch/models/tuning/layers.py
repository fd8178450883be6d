"""The modules that tuning adds to a stage. Their parameters are small, and whole on every tensor-parallel rank."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from megatron_patch.checkpoint.distributed import placements
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.models.common.architecture import round_up
from megatron_patch.models.common.blocks import Layer
from megatron_patch.models.common.experts import GroupedExperts
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.adapter import Adapter, factor_key
from megatron_patch.models.tuning.plan import Tuning
from megatron_patch.models.tuning.rows import ROWS
from megatron_patch.runtime.groups import Groups


class Addition(torch.nn.Module):
    """Its parameters are its own, not a child's: overlapped gathering waits for those when the module is called."""

    def __init__(self, groups: Groups) -> None:
        super().__init__()
        self.groups = groups
        self.by_key: dict[str, Any] = {}

    def add(self, key: str, shape: tuple[int, ...], like: Tensor) -> Any:
        parameter = self.by_key[key] = torch.nn.Parameter(like.new_empty(shape))
        self.register_parameter(f"tensor{len(self.by_key)}", parameter)
        return parameter

    def sharded_state_dict(self, prefix: str = "", **_: Any) -> dict[str, ShardedTensor]:
        megatron = self.groups.megatron
        return {
            prefix + key: ShardedTensor.from_rank_offsets(
                key, tensor, replica_id=(int(hasattr(tensor, "shared")), megatron.tp.rank(), megatron.dp_cp.rank())
            )
            for key, tensor in self.by_key.items()
        }


class Additions(torch.nn.ModuleList):
    def sharded_state_dict(self, prefix: str = "", **_: Any) -> dict[str, ShardedTensor]:
        added: list[Any] = list(self)
        return {name: entry for each in added for name, entry in each.sharded_state_dict(prefix).items()}


class LoraBranch(Addition):
    """The adapters of all the modules that one Megatron linear layer fuses. Ranks exchange only rank-wide values."""

    def __init__(self, linear: Any, blocks: list[ShardedTensor], rule: Rule, adapter: Adapter, groups: Groups) -> None:
        """`blocks` are this rank's of the layer's weight."""
        super().__init__(groups)
        weight = linear.weight
        self.dropout = adapter.dropout
        self.splits_outputs, self.splits_inputs = (weight.shape[axis] < rule.shape[axis] for axis in (0, 1))
        self.sequence = (self.splits_outputs or self.splits_inputs) and linear.config.sequence_parallel
        self.columns = slice(blocks[0].global_offset[1], blocks[0].global_offset[1] + weight.shape[1])
        # Set where the layer is whole, but each rank gives it other tokens.
        self.own_tokens = self.sequence or getattr(weight, "sum_gradients_across_tp_domain", False)
        self.own_tokens |= getattr(weight, "sequence_parallel", False)
        self.a: list[Tensor] = []
        self.b: list[Tensor] = []
        self.scales: list[float] = []
        starts, stacked = {}, 0
        for name, (outputs, inputs) in rule.sources.items():
            if (module := name.removesuffix(".weight")) in adapter.modules:
                a = self.add(factor_key(module, "A"), (adapter.rank_of(module), inputs), weight)
                b = self.add(factor_key(module, "B"), (outputs, adapter.rank_of(module)), weight)
                a.sum_gradients_across_tp_domain = self.own_tokens or self.splits_inputs
                b.sum_gradients_across_tp_domain = self.own_tokens or self.splits_outputs
                self.a.append(a)
                self.b.append(b)
                self.scales.append(adapter.scale_of(module))
                starts[name], stacked = stacked, stacked + outputs
        self.padding = rule.shape[1] - inputs
        # For each row of the weight, its row among the stacked Bs, or the row of zeros after them.
        rows = torch.full((len(weight),), stacked)
        for block, part in zip(blocks, rows.split([len(block.data) for block in blocks]), strict=True):
            for name, (source,), view in rule.overlaps(block.global_offset, part):
                if name in starts:
                    view.copy_(torch.arange(source.start, source.stop) + starts[name])
        in_order = len(rows) == stacked and torch.equal(rows, torch.arange(stacked))
        self.rows = None if in_order else rows.to(weight.device)
        linear.register_forward_hook(self._add_to_output)

    def _add_to_output(self, _: Any, arguments: tuple[Tensor, ...], result: Any) -> Any:
        if isinstance(result, tuple):  # Megatron's layers return their bias beside it
            return self(arguments[0], result[0]), *result[1:]
        return self(arguments[0], result)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        group = self.groups.megatron.tp
        narrow = F.linear(self._dropped(inputs), self._joined_a())
        if self.splits_outputs and self.sequence:
            narrow = tp.gather_from_sequence_parallel_region(narrow, group=group)
        elif self.splits_outputs:
            narrow = tp.copy_to_tensor_model_parallel_region(narrow, group)
        elif self.splits_inputs and self.sequence:
            narrow = tp.reduce_scatter_to_sequence_parallel_region(narrow, group)
        elif self.splits_inputs:
            narrow = tp.reduce_from_tensor_model_parallel_region(narrow, group)
        rows, b = outputs.flatten(0, -2), self._joined_b()
        return torch.addmm(rows, narrow.flatten(0, -2), b.T, alpha=self.scales[0]).view(outputs.shape)

    # These two leave out each step that would change nothing: a GPU waits for the host to issue such small ones.

    def _joined_a(self) -> Tensor:
        a = torch.cat(self.a) if self.a[1:] else self.a[0]
        a = F.pad(a, (0, self.padding)) if self.padding else a
        return a[:, self.columns] if self.splits_inputs else a

    def _joined_b(self) -> Tensor:
        """Without the first module's scale, which addmm applies without a rounding."""
        shared = self.scales[0]
        scaled = [b if scale == shared else b * (scale / shared) for b, scale in zip(self.b, self.scales, strict=True)]
        b = torch.block_diag(*scaled) if scaled[1:] else scaled[0]
        return b if self.rows is None else F.pad(b, (0, 0, 0, 1)).index_select(0, self.rows)

    def _dropped(self, inputs: Tensor) -> Tensor:
        if not (self.training and self.dropout):
            return inputs
        # Ranks that hold the same input must drop the same entries of it, and the others must not.
        with tp.get_cuda_rng_tracker().fork() if self.own_tokens or self.splits_inputs else contextlib.nullcontext():
            return F.dropout(inputs, self.dropout)


class ExpertBranch(Addition):
    """The adapters of one matrix of this rank's experts. Like that, each factor has a row for each expert."""

    def __init__(self, linear: Any, weight: Tensor, rule: Rule, adapter: Adapter, groups: Groups) -> None:
        super().__init__(groups)
        ((module, (_, outputs, inputs)),) = rule.sources.items()
        self.rank, self.scale = adapter.rank_of(module), adapter.scale_of(module)
        for factor, width in (("A", inputs), ("B", outputs)):
            self.add(factor_key(module, factor), (len(weight), self.rank * width), weight).allreduce = False
        linear.register_forward_hook(lambda _, arguments, outputs: self(arguments[0], arguments[2], outputs))

    def forward(self, inputs: Tensor, ends: Tensor, outputs: Tensor) -> Tensor:
        a, b = self.by_key.values()
        a, b = a.view(len(a), self.rank, -1), b.view(len(b), -1, self.rank)
        if padding := round_up(self.rank, 8) - self.rank:  # the kernels need rows of whole 16 bytes
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        return outputs.add(F.grouped_mm(F.grouped_mm(inputs, a.mT, offs=ends), b.mT, offs=ends), alpha=self.scale)

    def sharded_state_dict(self, prefix: str = "", **_: Any) -> dict[str, ShardedTensor]:
        megatron = self.groups.megatron
        rows, replica = (0, megatron.ep.rank(), megatron.ep.size()), (0, 0, megatron.expt_dp.rank())
        return {
            prefix + key: ShardedTensor.from_rank_offsets(key, tensor, rows, replica_id=replica)
            for key, tensor in self.by_key.items()
        }


class NewRows(Addition):
    """Stands in for some rows of a frozen table."""

    def __init__(self, key: str, ids: Sequence[int], table: Tensor, groups: Groups) -> None:
        super().__init__(groups)
        self.add(key, (len(ids), table.shape[1]), table)
        self.ids = ids
        places = torch.full((max(ids) + 2,), -1).index_put((torch.tensor(ids),), torch.arange(len(ids)))
        self.places = places.to(table.device)  # its last entry stands for all higher ids

    def forward(self) -> Tensor:
        return next(self.parameters())

    def replace_lookups(self, _: Any, arguments: tuple[Tensor, ...], embeddings: Tensor) -> Tensor:
        places = self.places[arguments[0].clamp(max=len(self.places) - 1)]
        return torch.where(places[..., None] >= 0, F.embedding(places.clamp(min=0), self()), embeddings)


def apply_tuning(stage: Any, source: ModelSource, tuning: Tuning, groups: Groups) -> None:
    """Call it before Megatron wraps the stage, which gives buffers only to what trains."""
    placed, trained = placements([stage], groups.megatron.dp_cp), tuning.trained
    adapted = {host.key: host for key, (_, host) in tuning.added.items() if not key.startswith(ROWS)}
    additions: list[Any] = []
    in_tower: list[Any] = []  # its own, so that it knows whether it trains
    for parameter, blocks in placed.items():
        parameter.requires_grad_(blocks[0].key in trained)
    for module in stage.modules():
        if getattr(module, "apply_bias", False) and module.bias.requires_grad and not module.weight.requires_grad:
            # Transformer Engine takes a fused bias's gradient from the weight's kernel, which would never run.
            module.gemm_bias_unfused_add = True
        if isinstance(module, GroupedExperts) and source.adapter:
            for linear, weight in ((module.linear_fc1, module.weight1), (module.linear_fc2, module.weight2)):
                if rule := adapted.get(placed[weight][0].key):
                    additions.append(ExpertBranch(linear, weight, rule, source.adapter, groups))
        blocks = placed.get(module._parameters.get("weight"), [])
        if blocks and ROWS + blocks[0].key in tuning.added:
            rows = NewRows(ROWS + blocks[0].key, source.new_tokens, module.weight, groups)
            additions.append(_new_rows(stage, module, rows))
        elif blocks and blocks[0].key in adapted and source.adapter:
            branch = LoraBranch(module, blocks, adapted[blocks[0].key], source.adapter, groups)
            (in_tower if blocks[0].key.startswith("tower.") else additions).append(branch)
    for key, parameter in (item for addition in additions + in_tower for item in addition.by_key.items()):
        parameter.requires_grad_(key in trained)
    if in_tower:
        stage.tower.additions = Additions(in_tower)
    if additions:
        stage.additions = Additions(additions)
    learning = {tuning.host(key) for key in trained}
    for layer in (module for module in stage.modules() if isinstance(module, Layer)):
        layer.learns = any(placed[parameter][0].key in learning for parameter in layer.parameters())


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
