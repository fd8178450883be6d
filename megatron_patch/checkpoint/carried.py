"""Tensors that no module of ours runs, but that servers may. They pass from a source to its exports as bytes.

A Megatron checkpoint holds each as a vector of bytes, and its manifest has their types and shapes.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_patch.checkpoint.distributed import block_at, fill_from, read_block
from megatron_patch.checkpoint.huggingface import INDEX, WRITTEN_TYPES, SafetensorsFolder
from megatron_patch.checkpoint.mapping import Shape
from megatron_patch.checkpoint.streaming import Piece, pieces
from megatron_patch.errors import UserError
from megatron_patch.files import read_json

CARRIED = "carried."  #: before a tensor's name, in a Megatron checkpoint


@dataclass(frozen=True)
class Carried:
    tensors: dict[str, tuple[str, Shape]]  #: name -> type and shape
    fill: Callable[[Iterable[ShardedTensor]], None]

    @classmethod
    def take(cls, folder: SafetensorsFolder, prefixes: tuple[str, ...]) -> Self:
        """Those whose names start with one of `prefixes`. `folder` is left with the others."""
        own = copy.copy(folder)
        stored = {name: each for some in _beside(folder, prefixes) for name, each in some.tensors.items()}
        own.tensors = {name: each for name, each in (stored | folder.tensors).items() if name.startswith(prefixes)}
        folder.tensors = {name: each for name, each in folder.tensors.items() if name not in own.tensors}
        tensors = {name: (WRITTEN_TYPES.get(each.dtype, each.dtype), each.shape) for name, each in own.tensors.items()}
        for name, (dtype, _) in tensors.items():
            if dtype not in WRITTEN_TYPES.values():
                raise UserError(f"In {folder.path}, {name} has type {dtype}. Use a checkpoint that is not quantised.")

        def fill(blocks: Iterable[ShardedTensor]) -> None:
            for block in blocks:
                (mapped,) = own.read_many([block.key.removeprefix(CARRIED)])
                fill_from(block, mapped.flatten().contiguous().view(torch.uint8))

        return cls(tensors, fill)

    def outline(self, name: str) -> torch.Tensor:
        dtype, shape = self.tensors[name]
        return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")

    def pieces(self) -> list[tuple[str, Piece]]:
        return [(name, piece) for name in sorted(self.tensors) for piece in pieces(self.size(name))]

    def size(self, name: str) -> Shape:
        """Of its vector of bytes."""
        return (self.outline(name).nbytes,)

    def read(self, name: str, piece: Piece) -> torch.Tensor:
        return read_block(self.fill, CARRIED + name, self.size(name), piece, torch.uint8)

    def blocks(self, share: int, shares: int) -> list[ShardedTensor]:
        """One rank's share of the bytes, read into host memory."""
        return [
            block_at(CARRIED + name, self.read(name, piece), self.size(name), piece.offset)
            for name, piece in self.pieces()[share::shares]
        ]


NOTHING_CARRIED = Carried({}, lambda _: None)


def _beside(folder: SafetensorsFolder, prefixes: tuple[str, ...]) -> list[SafetensorsFolder]:
    """Some tools add such tensors in a file of their own. Beside a single model file, only the index names it."""
    listed = read_json(folder.path / INDEX).get("weight_map", {}) if prefixes and (folder.path / INDEX).exists() else {}
    files = {file for name, file in listed.items() if name.startswith(prefixes) and name not in folder.tensors}
    return [SafetensorsFolder(folder.path, file) for file in sorted(files) if (folder.path / file).exists()]
