"""Bin packing: samples into rows by their lengths, and rows onto ranks and micro-batches by their costs."""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

_CLOSE_ENOUGH = 1.002  # of the mean; no estimate is that good


def best_fit_packs(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices into `lengths`, grouped. Longest first, each goes into the fullest pack that has room for it."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # (free tokens, pack), sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tightest = bisect_left(rooms, (lengths[index], 0))
        if tightest < len(rooms):
            room, pack = rooms.pop(tightest)
        else:
            room, pack = capacity, len(packs)
            packs.append([])
        packs[pack].append(index)
        insort(rooms, (room - lengths[index], pack))
    return sorted(sorted(pack) for pack in packs)


def spread[T](packs: list[list[T]], rows: int) -> list[list[T]]:
    """Halves the packs with the most samples until there are `rows` of them, or none can be split."""
    packs = list(packs)
    while len(packs) < rows:
        largest = max(range(len(packs)), key=lambda pack: len(packs[pack]))
        pack = packs[largest]
        if len(pack) == 1:
            break
        packs[largest : largest + 1] = [pack[: len(pack) // 2], pack[len(pack) // 2 :]]
    return packs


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
