"""Gives each row its split. Validation rows are chosen while streaming, before their number is known."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction

from megatron_patch.data.shards.format import Part
from megatron_patch.data.shards.samples import Outcome, Task
from megatron_patch.data.sources.row import Source


class Splitter:
    def __init__(self, sources: Sequence[Source], val_fraction: float, forced: str | None) -> None:
        self._sources, self._forced = sources, forced
        # A meta file's datasets each start afresh, so a file that is listed twice holds out the same rows twice.
        shared = assign_splits(val_fraction)
        self._drawn = [shared if source.listed_as is None else assign_splits(val_fraction) for source in sources]
        self._parts: dict[str, dict[tuple[int, str | None], Part]] = defaultdict(dict)

    def place(self, task: Task, outcome: Outcome) -> str:
        """Call it for each written row in turn. A part's rows must follow one another within their split."""
        split = self._forced or outcome.split or "train"
        if split == "train":
            split = next(self._drawn[task.source])
        source, name = self._sources[task.source], task.row.part
        first = Part(name or source.path.name, repeats=source.repeats if split == "train" else 1)
        self._parts[split].setdefault((task.source, name), first).samples += len(outcome.samples)
        return split

    def parts(self) -> dict[str, list[Part]]:
        """Of the splits in which a row named its part."""
        named = (split for split, parts in self._parts.items() if any(name is not None for _, name in parts))
        return {split: list(self._parts[split].values()) for split in named}


def assign_splits(val_fraction: float) -> Iterator[str]:
    """The split of each row in turn; the same on every run.

    One row of every 1 / val_fraction is held out, at a random place so that data in a repeating order is sampled
    fairly. The first row trains and the second validates, so that neither split of a small set is empty.
    """
    if val_fraction == 0:
        yield from itertools.repeat("train")
    period = 1 / Fraction(str(val_fraction))
    chance = random.Random(0)
    for block in itertools.count():
        start, end = math.ceil(block * period), math.ceil((block + 1) * period)
        held_out = chance.randrange(start, end) if block else 1
        yield from ("val" if row == held_out else "train" for row in range(start, end))
