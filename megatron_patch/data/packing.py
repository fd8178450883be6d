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


def even_runs(count: int, bins: int) -> list[list[int]]:
    """range(count), cut into runs whose lengths differ by at most one."""
    return [list(range(number * count // bins, (number + 1) * count // bins)) for number in range(bins)]


def balance(costs: Sequence[float], bins: int) -> list[list[int]]:
    """Indices into `costs`, in bins of nearly equal total cost. Every process gets the same answer.

    The bins are of equal size if the rows divide. The costliest row goes first, each to the lightest bin with room.
    Swaps then relieve the heaviest bin.
    """
    rows = len(costs)
    if bins <= 1 or rows <= bins:
        return even_runs(rows, bins)
    size = math.ceil(rows / bins)
    costs = [*costs, *[0.0] * (size * bins - rows)]
    contents: list[list[int]] = [[] for _ in range(bins)]
    with_room = [(0.0, number) for number in range(bins)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, number = heapq.heappop(with_room)
        contents[number].append(index)
        if len(contents[number]) < size:
            heapq.heappush(with_room, (load + costs[index], number))
    swapped = _swap(np.array(costs, dtype=np.float64), np.array(contents)).tolist()
    return sorted(sorted(index for index in content if index < rows) for content in swapped)


def _swap(costs: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """`contents` is [bins, size]."""
    for _ in range(4 * len(contents)):  # bounds the time; it rarely takes more than one swap per bin
        held = costs[contents]
        loads = held.sum(axis=1)
        top = loads.argmax()
        if loads[top] <= _CLOSE_ENOUGH * loads.mean():
            break
        moved = held[top][:, None, None] - held  # [its row, other bin, that bin's row]
        worse_of_both = np.maximum(loads[top] - moved, loads[:, None] + moved)
        mine, other, theirs = np.unravel_index(worse_of_both.argmin(), moved.shape)
        if worse_of_both[mine, other, theirs] >= loads[top]:
            break
        contents[top, mine], contents[other, theirs] = contents[other, theirs], contents[top, mine]
    return contents
