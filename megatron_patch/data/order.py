"""A shuffle that is computed one element at a time, so that it needs neither memory nor a replay on resume."""

from hashlib import blake2b

_ROUNDS = 6


def draw_seed(seed: int, position: int) -> str:
    """Of the random choices for the sample at a position: its answer, and its augmentation."""
    return f"{seed}/{position}"


def shuffled_index(index: int, size: int, key: str) -> int:
    """Element `index` of the permutation of range(size) that `key` selects.

    A Feistel network permutes the next power of four; a result beyond `size` goes through it again.
    """
    half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_ in range(_ROUNDS):
            noise = blake2b(f"{key}/{round_}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        index = left << half_bits | right
        if index < size:
            return index
