"""Text to token ids, in which users' text can never produce a control token."""

import json
import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from megatron_patch.data.skips import Skip
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.windows import encode_in_windows

type Encoded = tuple[array[int], array[int]]  #: ids, and whether each is labelled


@dataclass(frozen=True)
class Segment:
    content: str | int  #: text, or a control token's id
    labelled: bool = False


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

        # A copy that spells out control tokens as text, and still knows box, reference and user-added tokens.
        settings = json.loads(tokenizer.backend_tokenizer.to_str())
        for token in settings["added_tokens"]:
            token["special"] = token["id"] in self._control_ids
        settings.update(post_processor=None, truncation=None, padding=None)
        text = json.dumps(settings)
        # SentencePiece-like tokenizers may add a space to a sequence's first text, and not to one after a token.
        later = text.replace('"prepend_scheme": "first"', '"prepend_scheme": "never"')
        self._first = _spelling_out(text)
        self._later = self._first if later == text else _spelling_out(later)
        added = tokenizer.added_tokens_decoder
        self._eat_before = {token_id for token_id in self._control_ids if added[token_id].lstrip}
        self._eat_after = {token_id for token_id in self._control_ids if added[token_id].rstrip}
        self._start_ids = array("i", inputs.start_ids)

    def encode(self, segments: Sequence[Segment], first: bool = True, enough: float = math.inf) -> Encoded:
        """`first` says that they begin a sample. The result may be cut short once it is longer than `enough`.

        Neighbouring texts are tokenised as one, as they are at inference. A token across two is labelled if one is.
        """
        ids, labelled = array("i"), array("b")
        for more_ids, more_labelled in self._stretches(segments, first):
            ids.extend(more_ids)
            labelled.extend(more_labelled)
            if len(ids) > enough:
                break
        if first and ids[: len(self._start_ids)] != self._start_ids:
            return self._start_ids + ids, array("b", bytes(len(self._start_ids))) + labelled
        return ids, labelled

    def _stretches(self, segments: Sequence[Segment], first: bool) -> Iterator[tuple[list[int], list[bool]]]:
        text, token_before = "", None
        spans: list[tuple[int, int]] = []  # the labelled characters of `text`
        for segment in (*segments, None):
            if segment is not None and isinstance(segment.content, str):
                if segment.labelled and segment.content:
                    spans.append((len(text), len(text) + len(segment.content)))
                text += segment.content
                continue
            if text:
                start = len(text) - len(text.lstrip()) if token_before in self._eat_after else 0
                end = len(text.rstrip()) if segment and segment.content in self._eat_before else len(text)
                tokenizer = self._first if first and token_before is None else self._later
                moved = [(left - start, right - start) for left, right in spans]
                yield from self._encode_text(tokenizer, text[start:end], moved)
                text, spans = "", []
            if segment is not None:
                token_before = int(segment.content)
                yield [token_before], [segment.labelled]

    def _encode_text(
        self, tokenizer: Tokenizer, text: str, spans: list[tuple[int, int]]
    ) -> Iterator[tuple[list[int], list[bool]]]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Skip("bad_text", "its text holds half of a surrogate pair") from None
        # A token can only be labelled by the first span that ends after its start.
        firsts, lasts = [*(first for first, _ in spans), len(text)], [last for _, last in spans]
        for ids, offsets in encode_in_windows(tokenizer, self._later, text):
            if not self._control_ids.isdisjoint(ids):
                raise Skip("bad_text", "the tokenizer can only write its text with a control token")
            if not spans or spans == [(0, len(text))]:
                yield ids, [bool(spans)] * len(ids)
            else:
                yield ids, [firsts[bisect_right(lasts, start)] < end for start, end in offsets]


def _spelling_out(settings: str) -> Tokenizer:
    tokenizer = Tokenizer.from_str(settings)
    tokenizer.encode_special_tokens = True
    return tokenizer
