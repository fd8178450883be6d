"""The three layouts in which files hold a layer's experts. All else sees the fused one, which loaded models have.

fused       gate_up_proj [experts, 2 * width, hidden], gate first, and down_proj [experts, hidden, width]
transposed  the same names, with the last two axes swapped
separate    N.gate_proj.weight, N.up_proj.weight and N.down_proj.weight for expert N
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from megatron_patch.checkpoint.huggingface import TensorFolder
from megatron_patch.checkpoint.mapping import Region, Shape
from megatron_patch.errors import UserError

type ExpertLayout = Literal["fused", "transposed", "separate"]

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_SEPARATE = re.compile(r"(.*\.experts)\.\d+\.(gate_proj|up_proj|down_proj)\.weight")


def holds_experts(name: str) -> bool:
    """Whether it is the name of a fused tensor."""
    return name.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def stored_shapes(name: str, shape: Shape, layout: ExpertLayout) -> dict[str, Shape]:
    """What files hold for the tensor that a loaded model has under this name, be it experts or not."""
    if layout == "fused" or not holds_experts(name):
        return {name: shape}
    count, outputs, inputs = shape
    if layout == "transposed":
        return {name: (count, inputs, outputs)}
    return {part: (outputs // len(own), inputs) for n in range(count) for own in [_parts(name, n)] for part in own}


def stored_rows(
    name: str, shape: Shape, layout: ExpertLayout, first: int, rows: torch.Tensor
) -> Iterator[tuple[str, int, torch.Tensor]]:
    """For whole rows of that tensor from `first` on: (a name in the files, the first row there, the values)."""
    if layout == "fused" or not holds_experts(name):
        yield name, first, rows
    elif layout == "transposed":
        yield name, first, _swapped(rows, shape[1:])
    else:
        for expert, matrix in enumerate(rows.unflatten(1, shape[1:]), first):
            names = _parts(name, expert)
            yield from ((part, 0, values) for part, values in zip(names, matrix.chunk(len(names)), strict=True))


def _parts(fused: str, expert: int) -> list[str]:
    module, _, matrix = fused.rpartition(".")
    return [f"{module}.{expert}.{part}.weight" for part in _PARTS[matrix]]


def _fused_name(stored: str) -> str:
    if found := _SEPARATE.fullmatch(stored):
        return f"{found[1]}.{'down_proj' if found[2] == 'down_proj' else 'gate_up_proj'}"
    return stored


def _swapped(rows: torch.Tensor, matrix: Shape) -> torch.Tensor:
    """Each row is a matrix of that shape, and comes back as its transpose."""
    result = rows.new_empty(len(rows), *matrix[::-1])
    for target, row in zip(result, rows, strict=True):  # torch copies in blocks only for a single matrix
        target.copy_(row.view(matrix).T)
    return result.flatten(1)


class FusedExperts:
    """Reads like a folder with fused experts. A read touches only the bytes of the experts that it asks for."""

    def __init__(self, folder: TensorFolder, shape_of: Callable[[str], Shape | None], where: Path | str) -> None:
        """`shape_of` gives the shape that the config implies for a fused tensor's name, if it has a place for it."""
        self.folder = folder
        fused = {name: _fused_name(name) for name in folder.tensors}
        self._shapes = {name: shape for name in fused.values() if holds_experts(name) and (shape := shape_of(name))}
        self.layout = self._find_layout()
        members = {
            part: name for name, shape in self._shapes.items() for part in self._checked_parts(name, shape, where)
        }
        if both := next((name for name in self._shapes if name in folder.tensors and name not in members), None):
            raise UserError(f"{where} holds the same experts twice, in {both} and one by one. Remove one.")
        self.tensors = {
            members.get(name, name): replace(stored, shape=self._shapes[members[name]]) if name in members else stored
            for name, stored in folder.tensors.items()
        }

    def read(self, name: str, region: Region = (slice(None),)) -> torch.Tensor:
        if name not in self._shapes or self.layout == "fused":
            return self.folder.read(name, region)
        count, outputs, inputs = self._shapes[name]
        if self.layout == "transposed":
            rows = _swapped(self.folder.read(name, region[:1]), (inputs, outputs))
        else:
            parts = [self.folder.read(part) for expert in range(count)[region[0]] for part in _parts(name, expert)]
            rows = torch.cat(parts).view(-1, outputs * inputs)
        return rows[(slice(None), *region[1:])]

    def read_many(self, names: Iterable[str]) -> Iterator[torch.Tensor]:
        for are_experts, group in itertools.groupby(names, self._shapes.__contains__):
            some = list(group)
            yield from (
                (self.read(n).view(self._shapes[n]) for n in some) if are_experts else self.folder.read_many(some)
            )

    def _find_layout(self) -> ExpertLayout:
        """One of a layer's two matrices may be square, but never both."""
        stored = self.folder.tensors
        if self._shapes.keys() - stored.keys():
            return "separate"
        swapped = (stored[name].shape == (e, i, o) != (e, o, i) for name, (e, o, i) in self._shapes.items())
        return "transposed" if any(swapped) else "fused"

    def _checked_parts(self, name: str, shape: Shape, where: Path | str) -> Iterable[str]:
        parts, stored = stored_shapes(name, shape, self.layout), self.folder.tensors
        for part, expected in parts.items():
            if part not in stored:
                raise UserError(
                    f"{where} holds experts one by one, but lacks {part}. All layers need all {shape[0]} of them, "
                    "in the same layout."
                )
            if stored[part].shape != expected:
                raise UserError(
                    f"In {where}, {part} has shape {stored[part].shape}, but config.json implies {expected} "
                    f"for experts in the {self.layout} layout."
                )
        if len(types := sorted({stored[part].dtype for part in parts})) > 1:
            raise UserError(f"In {where}, the experts of {name} differ in type ({', '.join(types)}). Save them in one.")
        return parts
