"""Sources of a model's values. Each can fill any blocks of the Megatron tensors."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch

from megatron_patch.checkpoint.experts import ExpertLayout, FusedExperts, holds_experts
from megatron_patch.checkpoint.huggingface import FLOAT_TYPES, TensorFolder
from megatron_patch.checkpoint.mapping import Region, Rule, Shape, as_rows
from megatron_patch.errors import UserError
from megatron_patch.models.common.mapping import Mapping

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

INITIAL_STD = 0.02


class Weights(Protocol):
    def fill(self, blocks: Iterable["ShardedTensor"]) -> None: ...


class SomeWeights(Weights, Protocol):
    rules: dict[str, Rule]  #: of the tensors that it has, by key


class MappedWeights(ABC):
    """Values known by their Hugging Face names."""

    def __init__(self, mapping: Mapping) -> None:
        self.rules = {rule.key: rule for rule in mapping.rules}

    @abstractmethod
    def read(self, name: str, shape: Shape, region: Region) -> torch.Tensor: ...

    def fill(self, blocks: Iterable["ShardedTensor"]) -> None:
        for block in blocks:
            rule = self.rules[block.key]
            assert rule.shape == block.global_shape, (
                f"{rule.key}: mapped as {rule.shape}, built as {block.global_shape}"
            )
            parts = list(rule.overlaps(block.global_offset, block.data))
            if sum(view.numel() for _, _, view in parts) < block.data.numel():  # the rest is padding
                block.data.zero_()
            for name, shape in rule.sources.items():
                self._fill_from(name, shape, [(region, view) for its, region, view in parts if its == name])

    def _fill_from(self, name: str, shape: Shape, parts: list[tuple[Region, torch.Tensor]]) -> None:
        """In one read, although a fused matrix takes a few rows for each head. All parts have the same columns."""
        if not parts:
            return
        first, last = min(region[0].start for region, _ in parts), max(region[0].stop for region, _ in parts)
        values = self.read(name, shape, (slice(first, last), *parts[0][0][1:]))
        for (rows, *_), view in parts:
            view.copy_(values[rows.start - first : rows.stop - first])


class StoredWeights(MappedWeights):
    def __init__(self, mapping: Mapping, folder: TensorFolder) -> None:
        super().__init__(mapping)
        self.folder = folder
        self._transposed = {name for rule in mapping.rules if rule.transposed for name in rule.sources}
        self.names = {mapping.usual_name(name): name for name in folder.tensors}
        if mapping.head in self.names:  # a tied pair may be saved under this name alone
            self.names.setdefault(mapping.embedding, self.names[mapping.head])

    def read(self, name: str, shape: Shape, region: Region) -> torch.Tensor:
        if name in self._transposed:
            return self.folder.read(self.names[name], region[::-1]).T
        return self.folder.read(self.names[name], region)


class Routed:
    """The tensors that `own` has rules for, and all others from `rest`."""

    def __init__(self, own: SomeWeights, rest: Weights) -> None:
        self._own, self._rest = own, rest

    def holder(self, key: str) -> Weights:
        return self._own if key in self._own.rules else self._rest

    def fill(self, blocks: Iterable["ShardedTensor"]) -> None:
        blocks = list(blocks)
        self._own.fill(block for block in blocks if block.key in self._own.rules)
        self._rest.fill(block for block in blocks if block.key not in self._own.rules)


class RandomWeights(MappedWeights):
    """Each tensor is drawn from its name, so every layout starts from the same model."""

    def __init__(self, mapping: Mapping, seed: int) -> None:
        super().__init__(mapping)
        self.seed = seed
        self._bounds = {name: rule.drawn_between for rule in mapping.rules for name in rule.sources}

    def read(self, name: str, shape: Shape, region: Region) -> torch.Tensor:
        if bounds := self._bounds.get(name):
            return torch.empty(shape).uniform_(*bounds, generator=self._generator(name))[region]
        if len(shape) == 1:
            return torch.full(shape, 0.0 if name.endswith(".bias") else 1.0)[region]
        if holds_experts(name):  # each by itself, so that a rank draws only its own
            rows = [self._draw(f"{name}.{expert}", shape[1:]).flatten() for expert in range(shape[0])[region[0]]]
            return torch.stack(rows)[(slice(None), *region[1:])]
        return self._draw(name, shape)[region]

    def _draw(self, name: str, shape: Shape) -> torch.Tensor:
        return torch.normal(0.0, INITIAL_STD, as_rows(shape), generator=self._generator(name))

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(name.encode(), self.seed))


def fuse_experts(folder: TensorFolder, mapping: Mapping, where: Path | str) -> tuple[TensorFolder, ExpertLayout]:
    """The folder with any experts as the rules name them, and the layout that its files have."""
    if not (shapes := mapping.expert_shapes):
        return folder, "fused"
    fused = FusedExperts(folder, lambda name: shapes.get(mapping.usual_name(name)), where)
    return fused, fused.layout


def stores_own_head(folder: TensorFolder, mapping: Mapping) -> bool:
    """Whether the files hold both a head and an embedding, with different values."""
    names = {mapping.usual_name(name): name for name in folder.tensors}
    if mapping.head not in names or mapping.embedding not in names:
        return False
    head, embedding = names[mapping.head], names[mapping.embedding]
    shape = folder.tensors[head].shape
    if shape != folder.tensors[embedding].shape:
        return True
    pieces = [(slice(start, start + 4096),) for start in range(0, shape[0], 4096)]
    return not all(torch.equal(folder.read(head, piece), folder.read(embedding, piece)) for piece in pieces)


def check_names(
    names: Iterable[str], mapping: Mapping, tied: bool, where: Path | str, config: str = "config.json"
) -> dict[str, Shape]:
    """Every stored tensor has a rule, and every rule its tensors. Returns the shape expected under each stored name."""
    expected = {
        name: shape[::-1] if rule.transposed else shape
        for rule in mapping.rules
        for name, shape in rule.sources.items()
    }
    stored: dict[str, str] = {}
    for name in names:
        if (twin := stored.setdefault(mapping.usual_name(name), name)) != name:
            raise UserError(f"{where} holds one tensor under two names, {twin} and {name}. Remove one.")
    missing = expected.keys() - stored.keys()
    if tied:
        expected[mapping.head] = expected[mapping.embedding]
        missing -= {mapping.embedding} if mapping.head in stored else set()
    if unknown := sorted(stored[name] for name in stored.keys() - expected.keys()):
        raise UserError(f"{where} holds tensors that its {config} has no place for: {_some(unknown)}.")
    if missing == {mapping.head}:
        raise UserError(
            f"{where} contradicts itself: config.json says tie_word_embeddings=false, but there is no {mapping.head}. "
            "If the head was tied to the embedding, set tie_word_embeddings to true."
        )
    if missing:
        raise UserError(f"{where} lacks tensors that its {config} needs: {_some(sorted(missing))}.")
    return {name: expected[usual] for usual, name in stored.items()}


def check_tensors(
    folder: TensorFolder, mapping: Mapping, tied: bool, where: Path | str, config: str = "config.json"
) -> None:
    for name, shape in check_names(folder.tensors, mapping, tied, where, config).items():
        stored = folder.tensors[name]
        if stored.shape != shape:
            raise UserError(f"In {where}, {name} has shape {stored.shape}, but {config} implies {shape}.")
        if stored.dtype not in FLOAT_TYPES.values():
            raise UserError(f"In {where}, {name} has type {stored.dtype}. Use a checkpoint that is not quantised.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
