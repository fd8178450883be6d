"""Text to token ids, in which users' text can never produce a control token."""

import math
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tokenizers import Tokenizer
from tokenizers.models import BPE

from megatron_patch.data.skips import Skip
from megatron_patch.models.inputs import ChatInputs

type Encoded = tuple[array[int], array[float]]  #: ids, and the weight of each
type _Span = tuple[int, int, float]  #: labelled characters, and their weight

_SHORT_TEXT = 128  # characters


@dataclass(frozen=True)
class Segment:
    content: str | int  #: text, or a control token's id
    weight: float = 0.0  #: of its labels. Zero is for none


class TextTokenizer:
    def __init__(self, inputs: ChatInputs) -> None:
        tokenizer = inputs.tokenizer
        named = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, *inputs.control_ids}
        template = inputs.chat_template or ""
        #: The family's own, and any other special token that the template writes.
        self.control_tokens: dict[str, int] = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token_id in named or (token.special and token.content in template)
        }
        self._control_ids = frozenset(self.control_tokens.values())

        backend = tokenizer.backend_tokenizer
        steps = _steps_before_model(backend)
        # SentencePiece-like tokenizers may add a space to a sequence's first text, and not to one after a token.
        later = steps.replace('"prepend_scheme":"first"', '"prepend_scheme":"never"')
        self._first = _spelling_out(self._control_ids, backend, steps)
        self._later = self._first if later == steps else _spelling_out(self._control_ids, backend, later)
        added = tokenizer.added_tokens_decoder
        self._eat_before = {token_id for token_id in self._control_ids if added[token_id].lstrip}
        self._eat_after = {token_id for token_id in self._control_ids if added[token_id].rstrip}
        self._start_ids = array("i", inputs.start_ids)
        # Role headers and system prompts are most of a conversation's texts, and the same in each.
        self._encode_short = lru_cache(maxsize=256)(lambda which, text: list(self._encode_text(which, text, [])))

    def encode(self, segments: Sequence[Segment], first: bool = True, enough: float = math.inf) -> Encoded:
        """`first` says that they begin a sample. The result may be cut short once it is longer than `enough`.

        Neighbouring texts are tokenised as one, as they are at inference. A token across two is labelled if one is,
        with the weight of the first that is.
        """
        ids, weights = array("i"), array("f")
        for more_ids, more_weights in self._stretches(segments, first):
            ids.extend(more_ids)
            weights.extend(more_weights)
            if len(ids) > enough:
                break
        if first and ids[: len(self._start_ids)] != self._start_ids:
            return self._start_ids + ids, array("f", [0]) * len(self._start_ids) + weights
        return ids, weights

    def _stretches(self, segments: Sequence[Segment], first: bool) -> Iterator[tuple[list[int], list[float]]]:
        text, token_before = "", None
        spans: list[_Span] = []  # of `text`
        for segment in (*segments, None):
            if segment is not None and isinstance(segment.content, str):
                if segment.weight and segment.content:
                    spans.append((len(text), len(text) + len(segment.content), segment.weight))
                text += segment.content
                continue
            if text:
                start = len(text) - len(text.lstrip()) if token_before in self._eat_after else 0
                end = len(text.rstrip()) if segment and segment.content in self._eat_before else len(text)
                tokenizer = self._first if first and token_before is None else self._later
                moved = [(left - start, right - start, weight) for left, right, weight in spans]
                if spans or len(text) > _SHORT_TEXT:
                    yield from self._encode_text(tokenizer, text[start:end], moved)
                else:
                    yield from self._encode_short(tokenizer, text[start:end])
                text, spans = "", []
            if segment is not None:
                token_before = int(segment.content)
                yield [token_before], [segment.weight]

    def _encode_text(
        self, tokenizer: Tokenizer, text: str, spans: list[_Span]
    ) -> Iterator[tuple[list[int], list[float]]]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Skip("bad_text", "its text holds half of a surrogate pair") from None
        # A token can only be labelled by the first span that ends after its start.
        firsts, lasts, weights = zip(*spans, (len(text), math.inf, 0.0), strict=True)
        for ids, offsets in encode_in_windows(tokenizer, self._later, text):
            if not self._control_ids.isdisjoint(ids):
                raise Skip("bad_text", "the tokenizer can only write its text with a control token")
            if not spans or (firsts[0], lasts[0]) == (0, len(text)):
                yield ids, [weights[0]] * len(ids)
            else:
                nearest = ((bisect_right(lasts, start), end) for start, end in offsets)
                yield ids, [weights[span] if firsts[span] < end else 0.0 for span, end in nearest]


def _steps_before_model(backend: Tokenizer) -> str:
    """A tokenizer's JSON without the vocabulary, which takes a second to write and read."""
    hollow = Tokenizer(BPE())
    hollow.normalizer, hollow.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    return hollow.to_str()


def _spelling_out(control_ids: frozenset[int], backend: Tokenizer, steps: str) -> Tokenizer:
    """A copy that spells out control tokens as text, and still knows box, reference and user-added tokens."""
    tokenizer = Tokenizer.from_str(steps)
    tokenizer.model = backend.model
    added = backend.get_added_tokens_decoder()
    for token_id, token in added.items():
        token.special = token_id in control_ids
    tokenizer.add_tokens([added[token_id] for token_id in sorted(added)])
    tokenizer.encode_special_tokens = True
    return tokenizer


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
    """The ids that `opening` gives the text, and their characters. `later` is the same, for a text's middle.

    A tokenizer takes about 150 bytes for each character, so it gets one window at a time. A window's tokens are those
    of the whole text, except near its edges. So windows overlap, and one takes over from another in the middle of the
    overlap, where both give the same tokens. If they do not, the first window grows.
    """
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
