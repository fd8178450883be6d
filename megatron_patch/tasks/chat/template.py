"""Lays a conversation out with the checkpoint's chat template.

The template sees a numbered mark in place of each text. So it cannot alter or strip users' text, that text cannot pose
as the template's, and the place of every answer is known without counting header tokens.
"""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, takewhile

from jinja2 import TemplateError

from megatron_patch.data.record import Turn
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.marks import MARK, MarkedTurn, mark_turns
from megatron_patch.tasks.chat.tokens import Segment

_ONE_EXCHANGE = mark_turns([Turn("user", ("",)), Turn("assistant", ("",))], thinks=False)[0]


@dataclass(frozen=True)
class _Gap:
    """Where the conversation's n-th text goes."""

    number: int
    labelled: bool


@dataclass(frozen=True)
class _Layout:
    items: list[Segment | _Gap | None]  #: None is the place of the next medium
    stripped: int  #: turns whose reasoning the template left out


class ChatTemplate:
    def __init__(self, inputs: ChatInputs, control_tokens: Mapping[str, int]) -> None:
        self._inputs = inputs
        self._control_tokens = control_tokens
        self._thinks = "</think>" in (inputs.chat_template or "")
        longest_first = sorted([*inputs.media_marks, *control_tokens], key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join([MARK.format('[0-9]+'), *map(re.escape, longest_first)])})")
        self._layout = lru_cache(maxsize=1024)(self._lay_out)

    def segments(
        self, turns: Sequence[Turn], media: Sequence[list[Segment]], prompt: bool = False
    ) -> tuple[list[Segment], int]:
        """The conversation, and in how many turns the template left reasoning out.

        Labelled: what the model would have to write after the generation prompt, up to and with the end token.
        """
        marked, texts = mark_turns(turns, self._thinks)
        layout = self._layout(marked, prompt)
        self._layout(_ONE_EXCHANGE, False)  # only a last answer shows that its end token is not the next turn's start
        waiting = iter(media)
        segments: list[Segment] = []
        for item in layout.items:
            if item is None:
                segments += next(waiting)
            else:
                segments.append(Segment(texts[item.number], item.labelled) if isinstance(item, _Gap) else item)
        return segments, layout.stripped

    def end_of_turn_id(self) -> int:
        items = self._layout(_ONE_EXCHANGE, False).items
        return int([item.content for item in items if isinstance(item, Segment) and item.labelled][-1])

    def _lay_out(self, turns: tuple[MarkedTurn, ...], prompt: bool) -> _Layout:
        rendered = self._render(turns, prompt)
        written = [int(number) for number in re.findall(MARK.format("([0-9]+)"), rendered)]
        kept = set(written)
        thoughts = {number for turn in turns for number in turn.thoughts}
        if written != [number for turn in turns for number in turn.marks if number not in thoughts or number in kept]:
            raise UserError("the chat template drops, repeats or reorders some of its text")
        self._check_media(turns, rendered)

        items: list[Segment | _Gap | None] = []
        done = 0
        for turn in (turn for turn in turns if turn.role == "assistant"):
            start, end = self._answer_range(rendered, done, [number for number in turn.marks if number in kept])
            items += self._items(rendered[done:start], False) + self._items(rendered[start:end], True)
            done = end
        items += self._items(rendered[done:], False)
        return _Layout(items, stripped=sum(not set(turn.thoughts) <= kept for turn in turns))

    def _answer_range(self, rendered: str, after: int, marks: list[int]) -> tuple[int, int]:
        start = rendered.index(MARK.format(marks[0]), after)
        header = self.generation_prompt.partition("<think>")[0]
        if header and (place := rendered.rfind(header, after, start)) >= 0:
            start = place + shared_length(rendered[place:start], self.generation_prompt)
        last = MARK.format(marks[-1])
        end_token = self._splitter.search(rendered, rendered.index(last, after) + len(last))
        if end_token is None or end_token[0] not in self._control_tokens:
            raise UserError("the chat template ends an assistant turn without a special token to stop at")
        return start, end_token.end()

    def _items(self, rendered: str, labelled: bool) -> list[Segment | _Gap | None]:
        pieces = list(filter(None, self._splitter.split(rendered)))
        items: list[Segment | _Gap | None] = []
        for piece in pieces:
            if piece in self._inputs.media_marks:
                items.append(None)
            elif found := re.fullmatch(MARK.format("([0-9]+)"), piece):
                items.append(_Gap(int(found[1]), labelled))
            else:
                items.append(Segment(self._control_tokens.get(piece, piece), labelled))
        return _without_labels_around_media(items)

    @cached_property
    def generation_prompt(self) -> str:
        with_prompt, without = (self._render(_ONE_EXCHANGE[:1], prompt) for prompt in (True, False))
        return with_prompt[shared_length(with_prompt, without) :]

    def _render(self, turns: Sequence[MarkedTurn], prompt: bool) -> str:
        if not self._inputs.chat_template:
            raise UserError("the checkpoint has no chat template")
        try:
            return self._inputs.tokenizer.apply_chat_template(
                [turn.message() for turn in turns],
                chat_template=self._inputs.chat_template,
                tokenize=False,
                add_generation_prompt=prompt,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"the chat template refuses it ({error})") from None

    def _check_media(self, turns: Sequence[MarkedTurn], rendered: str) -> None:
        given = [kind for turn in turns for kind, _ in turn.parts if kind != "text"]
        marks = self._inputs.media_marks
        written = [marks[piece] for piece in self._splitter.findall(rendered) if piece in marks]
        if written != given:
            roles = sorted({turn.role for turn in turns if any(kind != "text" for kind, _ in turn.parts)})
            raise UserError(
                f"the chat template drops or reorders its media: it writes {len(written)} placeholders for the "
                f"{len(given)} in its {' and '.join(roles)} turns"
            )


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _without_labels_around_media(items: list[Segment | _Gap | None]) -> list[Segment | _Gap | None]:
    """What the template writes between two texts for a medium in an answer is not trained."""
    result: list[Segment | _Gap | None] = []
    for _, group in groupby(items, lambda item: isinstance(item, _Gap)):
        run = list(group)
        has_medium = None in run
        result += [Segment(item.content) if has_medium and isinstance(item, Segment) else item for item in run]
    return result
