"""Deals the rows of a global batch to ranks and micro-batches, so that none takes much longer than the others."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

_CLOSE_ENOUGH = 1.002  # of the mean; no estimate is that good


def even_runs(count: int, hands: int) -> list[list[int]]:
    """range(count), cut into runs whose lengths differ by at most one."""
    return [list(range(hand * count // hands, (hand + 1) * count // hands)) for hand in range(hands)]


def deal(costs: Sequence[float], hands: int) -> list[list[int]]:
    """Indices into `costs`, in hands whose dearest is cheap. Every process gets the same answer.

    The hands are of equal size if the rows divide. The dearest row goes first, each to the cheapest hand with room.
    Swaps then relieve the dearest hand.
    """
    rows = len(costs)
    if hands <= 1 or rows <= hands:
        return even_runs(rows, hands)
    size = math.ceil(rows / hands)
    costs = [*costs, *[0.0] * (size * hands - rows)]
    dealt: list[list[int]] = [[] for _ in range(hands)]
    with_room = [(0.0, hand) for hand in range(hands)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, hand = heapq.heappop(with_room)
        dealt[hand].append(index)
        if len(dealt[hand]) < size:
            heapq.heappush(with_room, (load + costs[index], hand))
    swapped = _swap(np.array(costs, dtype=np.float64), np.array(dealt)).tolist()
    return sorted(sorted(index for index in hand if index < rows) for hand in swapped)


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
