"""The factors of adapted experts as PEFT names and stacks them.

Ours are A [experts, rank, inputs] and B [experts, outputs, rank]. PEFT has A [experts * rank, inputs], expert after
expert, but B [outputs, rank * experts], in which the experts take turns. It wraps the module once for each adapted
matrix, so a factor's name tells only how deep it lies.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from megatron_patch.checkpoint.experts import holds_experts
from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG
from megatron_patch.checkpoint.mapping import Shape
from megatron_patch.errors import UserError
from megatron_patch.models.assembly import Borrowed, Tensors
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.tuning.adapter import Adapter


def to_peft(tensors: dict[str, torch.Tensor], adapter: Adapter) -> dict[str, torch.Tensor]:
    converted = dict(tensors)
    for ours, theirs in peft_names(adapter.modules):
        factor = converted.pop(ours)
        converted[theirs] = factor.flatten(0, 1) if _is_a(ours) else factor.permute(1, 2, 0).flatten(1)
    return converted


def from_peft(factors: dict[str, Borrowed], adapter: Adapter, mapping: Mapping, where: Path) -> Tensors:
    """The results are views of the mapped files."""
    shapes = {name: shape for rule, _ in adapter.rules(mapping) for name, shape in rule.sources.items()}
    converted: Tensors = dict(factors)
    for ours, theirs in peft_names(adapter.modules):
        if theirs not in factors:
            raise UserError(f"{where} lacks {theirs}, which target_parameters in its {ADAPTER_CONFIG} asks for.")
        del converted[theirs]
        converted[ours] = _unstacked(factors[theirs], shapes[ours], _is_a(ours))
    return converted


def peft_names(modules: Collection[str]) -> Iterator[tuple[str, str]]:
    """(our name, PEFT's) for each factor of those `modules` that are experts."""
    for module in filter(holds_experts, modules):
        owner, _, matrix = module.rpartition(".")
        is_inner = matrix == "gate_up_proj" and f"{owner}.down_proj" in modules
        for factor in "AB":
            yield f"{module}.lora_{factor}.weight", f"{owner}{'.base_layer' * is_inner}.lora_{factor}.weight"


def _is_a(name: str) -> bool:
    return name.endswith(".lora_A.weight")


def _unstacked(factor: Borrowed, shape: Shape, is_a: bool) -> torch.Tensor:
    count, rows, columns = shape
    stored, expected = factor.folder.tensors[factor.name], (count * rows, columns) if is_a else (rows, columns * count)
    if stored.shape != expected:
        raise UserError(
            f"In {stored.file}, {factor.name} has shape {stored.shape}, but {ADAPTER_CONFIG} and the base imply "
            f"{expected}. If this is its base, merge it with the release of PEFT that wrote it."
        )
    values = factor.folder.read(factor.name)
    return values.view(shape) if is_a else values.view(rows, columns, count).permute(2, 0, 1)
