"""The rows of new tokens in the embedding and the head. They are tensors of their own while the table is frozen."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from megatron.core.dist_checkpointing.mapping import ShardedTensor

from megatron_patch.checkpoint.distributed import block_at, fill_from
from megatron_patch.checkpoint.mapping import Rule, Shape, rename
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.tuning.selection import EMBEDDING_KEY
from megatron_patch.models.weights import Weights

ROWS = "new_rows."  #: before the table's key


def tables(mapping: Mapping) -> list[Rule]:
    return [rule for rule in mapping.rules if rule.key == EMBEDDING_KEY or mapping.head in rule.sources]


def row_rules(mapping: Mapping, ids: Sequence[int]) -> Iterator[tuple[Rule, Rule]]:
    """(the rule of the rows, that of their table). The rows' name is the one that PEFT gives them."""
    for table in tables(mapping) if ids else ():
        name = next(iter(table.sources)).removesuffix("weight") + "token_adapter.trainable_tokens_delta"
        yield rename(ROWS + table.key, name, (len(ids), table.shape[1])), table


class WithRows:
    """`base`, with its tables grown as needed and some of their rows replaced."""

    def __init__(
        self, base: Weights, mapping: Mapping, ids: Sequence[int], rows: Callable[[str], dict[int, torch.Tensor]]
    ) -> None:
        """`mapping` is that of `base`, `ids` are all the new tokens, and `rows` gives a table's replacements."""
        self._base, self._ids, self._rows = base, ids, rows
        self._shapes = {table.key: table.shape for table in tables(mapping)}

    def holder(self, key: str) -> Weights:
        return self if key in self._shapes or key.startswith(ROWS) else self._base

    def fill(self, blocks: Iterable[ShardedTensor]) -> None:
        others = []
        for block in blocks:
            if block.key in self._shapes:
                self._fill_table(block.key, block.global_offset, block.data)
            elif block.key.startswith(ROWS):
                fill_from(block, self._new_rows(block.key.removeprefix(ROWS)))
            else:
                others.append(block)
        self._base.fill(others)

    def _new_rows(self, key: str) -> torch.Tensor:
        rows = dict(self._rows(key))
        if others := [token for token in self._ids if token not in rows]:
            span = torch.empty(max(others) + 1 - min(others), self._shapes[key][1])
            self._fill_table(key, (min(others), 0), span)  # in one read, since each costs a whole block
            rows |= {token: span[token - min(others)] for token in others}
        return torch.stack([rows[token].float() for token in self._ids])

    def _fill_table(self, key: str, offset: Shape, data: torch.Tensor) -> None:
        (first, column), shape = offset, self._shapes[key]
        stored = max(shape[0] - first, 0)
        data[stored:] = 0
        if stored:
            self._base.fill([block_at(key, data[:stored], shape, offset)])
        for token, row in self._rows(key).items():
            if first <= token < first + len(data):
                data[token - first] = row[column : column + data.shape[1]]
