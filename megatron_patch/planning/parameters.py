"""A model's tensors, counted once for each piece that a layout may place: which are split, and which of them learn."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.models.common.architecture import StackShape
from megatron_patch.models.common.footprint import Split, Usage
from megatron_patch.models.common.layers import DenseMLP
from megatron_patch.models.common.mapping import UNUSED
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.plan import Tuning
from megatron_patch.models.tuning.selection import EMBEDDING_KEY, part_of, tower_block
from megatron_patch.runtime.layout import Layout

SPLITS: tuple[Split, ...] = (None, "tensor", "expert")
_IN_LAYER = re.compile(r"(decoder|tower\.blocks)\.layers\.(\d+)\.(.*)")


class Held(NamedTuple):
    """Entries on one rank."""

    parameters: int
    trained_dense: int
    trained_experts: int
    summed: int  #: the trained ones that are whole on each tensor-parallel rank, and get other gradients on each


class Learning(NamedTuple):
    """As in `Usage`."""

    trained: frozenset[str]
    adapted: frozenset[tuple[str, int]]

    def of(self, usage: Usage) -> Usage:
        return replace(usage, trained=self.trained, adapted=self.adapted)


@dataclass
class Piece:
    """A layer, the embedding, the rest of the tower, or all that follows the decoder's layers."""

    #: [all and trained, SPLITS]
    entries: np.ndarray = field(default_factory=lambda: np.zeros((2, len(SPLITS)), dtype=np.int64))
    trained: set[str] = field(default_factory=set)
    adapted: Counter[str] = field(default_factory=Counter)

    @property
    def learns(self) -> bool:
        return bool(self.entries[1].any())

    @functools.cached_property
    def learning(self) -> Learning:
        return Learning(frozenset(self.trained), frozenset(self.adapted.items()))


class Parameters:
    def __init__(self, source: ModelSource, tuning: Tuning) -> None:
        self._decoder, self._tower = source.architecture.decoder, source.architecture.tower
        self.decoder_layers = [Piece() for _ in range(self._decoder.layers)]
        self.tower_layers: defaultdict[int, Piece] = defaultdict(Piece)
        self.embedding, self.tower_rest, self.last = Piece(), Piece(), Piece()
        self._table = Piece()  #: the part of `embedding` of which a tied head has a copy
        for rule in source.mapping.rules:
            self._add(rule, rule, rule.key in tuning.rates)
        for key, (rule, host) in tuning.added.items():
            self._add(rule, host, key in tuning.rates)
        #: The tower's weights outside its layers that are run, in their order.
        self.around_tower = [
            rule
            for rule in source.mapping.rules
            if rule.key.startswith("tower.") and rule.key.endswith(".weight") and not _IN_LAYER.match(rule.key)
            if part_of(rule.key, source.mapping) != UNUSED
        ]
        self._in_tower = sum((piece.entries for piece in self.tower_layers.values()), self.tower_rest.entries)
        self._below = np.cumsum([piece.entries for piece in (Piece(), *self.decoder_layers)], axis=0)
        #: Whether any sharded matrix of the layers trains in full.
        self.trains_matrices = any(piece.entries[1, 1] for piece in self.decoder_layers)
        self.trains_tower_matrices = any(piece.entries[1, 1] for piece in self.tower_layers.values())
        self._held = functools.lru_cache(maxsize=4096)(self._count)

        learning = {tuning.host(key) for key in tuning.rates}
        in_tower = [key for key in learning if key.startswith("tower.")]
        blocks = (tower_block(k, self._tower.layers) or 0 for k in in_tower if not k.startswith("tower.projector."))
        self.tower_learns = bool(in_tower)  #: or its projector
        #: The layers that have a backward pass. On a later pipeline stage, all have one.
        self.tower_backward = range(min(blocks, default=self._tower.layers_run), self._tower.layers_run)
        learners = (layer for layer, piece in enumerate(self.decoder_layers) if piece.learns)
        lowest = 0 if in_tower or self.embedding.learns else next(learners, self._decoder.layers)
        self.decoder_backward = range(lowest, self._decoder.layers)

    def held(self, layout: Layout, stages: Iterable[range]) -> Held:
        """By a rank that has these of the decoder's layers."""
        return self._held(tuple(stages), layout.tensor, layout.expert, layout.replicated_tower)

    def _count(self, stages: tuple[range, ...], tensor: int, expert: int, replicated_tower: bool) -> Held:
        is_first, is_last = stages[0].start == 0, stages[-1].stop == self._decoder.layers
        entries = np.sum([self._below[layers.stop] - self._below[layers.start] for layers in stages], axis=0)
        if is_last:
            entries = entries + self.last.entries + self._table.entries * (self._decoder.tied and not is_first)
        if is_first:
            tower = self._in_tower
            entries = entries + self.embedding.entries + (_as_whole(tower) if replicated_tower else tower)
        everything, (whole, sharded, experts) = (entries // (1, tensor, expert)).tolist()
        return Held(sum(everything), whole + sharded, experts, whole if tensor > 1 else 0)

    def _add(self, rule: Rule, host: Rule, trains: bool) -> None:
        """`rule` is that of `host` itself, or of a tensor that tuning adds to it."""
        piece, name, split = self._place(host.key)
        module = name.removesuffix(".weight")
        if rule is host and trains:
            piece.trained.add(module)
        elif rule is not host:
            split = split if split == "expert" else None
            if trains and rule.key.endswith(".A"):
                piece.adapted[module] += next(iter(rule.sources.values()))[-2]
        for each in (piece, self._table) if host.key == EMBEDDING_KEY else (piece,):
            each.entries[: 1 + trains, SPLITS.index(split)] += math.prod(rule.shape)

    def _place(self, key: str) -> tuple[Piece, str, Split]:
        """With its name in that piece."""
        if found := _IN_LAYER.match(key):
            stack, layer, name = found[1], int(found[2]), found[3]
            if stack == "decoder":
                return self.decoder_layers[layer], name, _split_in_layer(self._decoder, layer, name)
            return self.tower_layers[layer], name, _split_in_layer(self._tower, layer, name)
        if key.startswith("tower."):
            return self.tower_rest, key, split_around_tower(key)
        split: Split = "tensor" if key in (EMBEDDING_KEY, "output_layer.weight") else None
        return self.embedding if key.startswith("embedding.") else self.last, key, split


def split_around_tower(key: str) -> Split:
    """Of the modules outside a tower's layers, only Megatron's MLPs are sharded."""
    return DenseMLP().split(key.rpartition(".mlp.")[2])


def _split_in_layer(shape: StackShape, layer: int, name: str) -> Split:
    kind, (slot, _, within) = shape.layer_kinds[layer], name.partition(".")
    sublayer = {"self_attention": kind.attention, "mlp": kind.mlp}.get(slot)
    return sublayer.split(within) if sublayer else None


def _as_whole(entries: np.ndarray) -> np.ndarray:
    return entries.sum(axis=1, keepdims=True) * [split is None for split in SPLITS]
