"""Deals the rows of a global batch to ranks and micro-batches, so that none takes much longer than the others."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_patch.data.rows import Row
from megatron_patch.errors import UserError

#: Every rank passes one message for each rank, and gets the one that each rank had for it.
type Exchange = Callable[[Sequence[Any]], list[Any]]

_CLOSE_ENOUGH = 1.002  # of the mean; no estimate is that good


def deal(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Indices into `costs`, in hands of equal size whose dearest is cheap. Every process gets the same answer.

    The dearest row goes first, each to the cheapest hand with room. Swaps then relieve the dearest hand.
    """
    size = len(costs) // hands
    if hands == 1 or size == 1:
        return [list(range(hand * size, (hand + 1) * size)) for hand in range(hands)]
    dealt: list[list[int]] = [[] for _ in range(hands)]
    with_room = [(0.0, hand) for hand in range(hands)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, hand = heapq.heappop(with_room)
        dealt[hand].append(index)
        if len(dealt[hand]) < size:
            heapq.heappush(with_room, (load + costs[index], hand))
    return sorted(map(sorted, _swap(np.array(costs, dtype=np.float64), np.array(dealt)).tolist()))


def _swap(costs: np.ndarray, dealt: np.ndarray) -> np.ndarray:
    """`dealt` is [hands, size]."""
    for _ in range(4 * len(dealt)):  # bounds the time; it rarely takes more than one swap per hand
        held = costs[dealt]
        loads = held.sum(axis=1)
        top = loads.argmax()
        if loads[top] <= _CLOSE_ENOUGH * loads.mean():
            break
        moved = held[top][:, None, None] - held  # [its row, other hand, that hand's row]
        worse_of_both = np.maximum(loads[top] - moved, loads[:, None] + moved)
        mine, other, theirs = np.unravel_index(worse_of_both.argmin(), moved.shape)
        if worse_of_both[mine, other, theirs] >= loads[top]:
            break
        dealt[top, mine], dealt[other, theirs] = dealt[other, theirs], dealt[top, mine]
    return dealt


@dataclass(frozen=True)
class Dealer:
    """One rank's part in dealing a step.

    With an `exchange`, each rank brings an equal run of the step's rows, and they swap costs and then rows, which hold
    no pixels yet. Without one, each rank brings all of the rows.
    """

    rank: int
    ranks: int
    micro_batch_size: int
    exchange: Exchange | None = None

    def micro_batches(self, rows: list[Row]) -> list[list[Row]]:
        own = self._own_rows(rows)
        hands = deal([row.cost for row in own], len(own) // self.micro_batch_size)
        return [[own[index] for index in hand] for hand in hands]

    def withdraw(self, error: Exception) -> None:
        """Takes the place of `micro_batches` when planning failed, so that all ranks stop at the same step."""
        if self.exchange:
            self.exchange([str(error) if isinstance(error, UserError) else f"A loader failed: {error!r}"] * self.ranks)

    def _own_rows(self, rows: list[Row]) -> list[Row]:
        costs = [row.cost for row in rows]
        if self.exchange is None:
            return [rows[index] for index in deal(costs, self.ranks)[self.rank]]
        shares = self.exchange([costs] * self.ranks)
        for share in shares:
            if isinstance(share, str):
                raise UserError(share)
        brought = dict(enumerate(rows, self.rank * len(rows)))
        hands = deal([cost for share in shares for cost in share], self.ranks)
        parcels = self.exchange([[brought[index] for index in hand if index in brought] for hand in hands])
        return [row for parcel in parcels for row in parcel]
