"""Chooses validation rows while streaming, before their number is known."""

import itertools
import math
import random
from collections.abc import Iterator
from fractions import Fraction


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
