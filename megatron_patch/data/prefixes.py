"""How far two texts, or two lists of tokens or turns, begin alike."""

import operator
from collections.abc import Sequence
from itertools import takewhile


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))
