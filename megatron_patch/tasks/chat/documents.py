"""Splits a long document into rows."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence


def split_document(length: int, blocks: Sequence[tuple[int, int]], seq_length: int) -> list[tuple[int, int]]:
    """Token ranges of at most `seq_length`. `blocks` are the media's ranges, each at most `seq_length - 2` long.

    A cut goes before a group of media where it can, so that they stay with the text that follows them. A cut inside
    text repeats one token, because nothing predicts the first token of a row.
    """
    block_ends = {end for _, end in blocks}
    firsts = [first for first, _ in blocks]
    ranges = []
    start = 0
    while length - start > seq_length:
        limit = start + seq_length
        nearby = blocks[bisect_left(firsts, start) : bisect_right(firsts, limit)]
        inside = [first for first, _ in nearby if first > start]
        before_groups = [first for first in inside if first not in block_ends]
        if before_groups:
            end = next_start = before_groups[-1]
        elif any(first < limit <= last for first, last in nearby):  # one group is longer than a row
            end = next_start = inside[-1]
        else:
            end, next_start = limit, limit - 1
        ranges.append((start, end))
        start = next_start
    return [*ranges, (start, length)]
