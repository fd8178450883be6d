"""Chooses which samples share a row, from their lengths alone."""

from bisect import bisect_left, insort
from collections.abc import Sequence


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
