"""Tokenises a long text a window at a time, since a tokenizer takes about 150 bytes for each character it is given.

A window's tokens are those of the whole text, except near its edges. So windows overlap, and one takes over from
another in the middle of the overlap, where both give the same tokens. If they do not, the first window grows.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator

from tokenizers import Tokenizer
from tokenizers.models import BPE

WINDOW = 2**16  #: characters
OVERLAP = 3 * 2**10
_NOT_SPACE = re.compile(r"\S|\Z")

type Offsets = list[tuple[int, int]]


class _Window:
    def __init__(self, tokenizer: Tokenizer, text: str, start: int, size: int) -> None:
        self.tokenizer, self.start, self.end = tokenizer, start, start + size
        encoding = tokenizer.encode(text[start : self.end], add_special_tokens=False)
        self.word_of = encoding.token_to_word
        self.ids: list[int] = encoding.ids
        self.offsets: Offsets = encoding.offsets  # in the whole text
        if start:
            self.offsets = [(start + left, start + right) for left, right in self.offsets]

    def token_at(self, character: int) -> int:
        """The first that starts there or later."""
        return bisect_left(self.offsets, (character,))

    def tokens(self, first: int, end: int | None) -> tuple[list[int], Offsets]:
        return self.ids[first:end], self.offsets[first:end]


def encode_in_windows(opening: Tokenizer, later: Tokenizer, text: str) -> Iterator[tuple[list[int], Offsets]]:
    """The ids that `opening` gives the text, and their characters. `later` is the same, for a text's middle."""
    window, done = _Window(opening, text, 0, WINDOW), 0
    while window.end < len(text):
        if following := _following(window, later, text):
            seam = _agreeing(window)[0]
            yield window.tokens(done, window.token_at(seam))
            window, done = following, following.token_at(seam)
        else:
            beyond_space = next(_NOT_SPACE.finditer(text, window.end)).start()
            window = _Window(window.tokenizer, text, window.start, beyond_space + window.end - 2 * window.start)
    yield window.tokens(done, None)


def _agreeing(window: _Window) -> tuple[int, int]:
    """The characters on which the next window has to agree."""
    return window.end - 2 * OVERLAP // 3, window.end - OVERLAP // 3


def _following(window: _Window, tokenizer: Tokenizer, text: str) -> _Window | None:
    left, right = _agreeing(window)
    first, end = window.token_at(left), window.token_at(right)
    shared = window.tokens(first, end)
    # How a run of white space is split can depend on what ends it, however far away. So can a word, but not under BPE.
    if first == end or text[left:right].isspace():
        return None
    if window.word_of(first) == window.word_of(end - 1) and not isinstance(tokenizer.model, BPE):
        return None
    following = _Window(tokenizer, text, window.offsets[window.token_at(window.end - OVERLAP)][0], WINDOW)
    return following if following.tokens(following.token_at(left), following.token_at(right)) == shared else None
