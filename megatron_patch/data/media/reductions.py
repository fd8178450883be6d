"""Images that a model sees below their own size, and so without their small print."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_patch.data.record import Record


@dataclass(frozen=True)
class Reduction:
    source: tuple[int, int]  #: height and width
    size: tuple[int, int]
    keys: tuple[str, ...]  #: that have to be raised to lift it

    @property
    def scale(self) -> float:
        """Of the side that loses most."""
        return min(new / old for old, new in zip(self.source, self.size, strict=True))

    def __str__(self) -> str:
        return f"{self.source[1]}x{self.source[0]} to {self.size[1]}x{self.size[0]}"


def reductions_of(encoder: Any, record: Record, pieces: Sequence[Any]) -> Sequence[Reduction | None]:
    """One for each image that the pieces show, or None if it keeps its size. Empty if the encoder does not tell."""
    return encoder.reductions(record, pieces) if record.images and hasattr(encoder, "reductions") else ()


@dataclass
class Reductions:
    images: int = 0
    found: Counter[Reduction] = field(default_factory=Counter)

    def add(self, reductions: Iterable[Reduction | None]) -> None:
        for reduction in reductions:
            self.images += 1
            if reduction:
                self.found[reduction] += 1

    def lines(self) -> list[str]:
        """How many and how far, and then what lifts it. Empty if none was shrunk."""
        if not (count := self.found.total()):
            return []
        ordered = sorted(self.found, key=lambda each: (each.scale, each.source, each.size))
        reached = itertools.accumulate(self.found[each] for each in ordered)
        median = next(each for each, so_far in zip(ordered, reached, strict=True) if 2 * so_far > count)
        by_keys: Counter[tuple[str, ...]] = Counter()
        for reduction, times in self.found.items():
            by_keys[reduction.keys] += times
        remedies = [
            f"raise {' and '.join(keys)} for {times:,}" if keys else f"no key lifts the model's own limit for {times:,}"
            for keys, times in by_keys.most_common()
        ]
        return [
            f"{count:,} of {self.images:,} images ({count / self.images:.1%}) are shrunk below their own size: "
            f"the median from {median}, the worst from {ordered[0]}",
            f"To keep their detail, {'; '.join(remedies)}" if any(by_keys) else "No key lifts this model's limit",
        ]
