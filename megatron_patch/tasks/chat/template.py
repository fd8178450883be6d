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
from typing import Any

from megatron_patch.data.record import Slot, Turn
from megatron_patch.data.skips import BAD_TEMPLATE, Skip
from megatron_patch.errors import UserError
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.tasks.chat.tokens import Segment

MARK = "\ue000{}\ue001"  # private-use characters

#: What templates that know about reasoning look for in a text. These stay in view, so that they can act on them.
_THINKING = {
    "assistant": re.compile(r"(\A\n+|(?:(?<!\n)\n+)?</?think>\n*)"),
    "user": re.compile(r"(\A<tool_response>|</tool_response>\Z)"),
}
_OUTER_NEWLINES = re.compile(r"(\A\n+|(?<!\n)\n+\Z)")
_FIRST_NEWLINE = re.compile(r"(\A\n)")  # some templates add one after a medium, unless the text has it


@dataclass(frozen=True)
class MarkedTurn:
    """What the template is shown of a turn: its structure, with a numbered mark in place of each text."""

    role: str
    parts: tuple[tuple[str, str], ...]  #: "text" and its marks, or "image" or "video" and nothing
    reasoning: str | None
    marks: range  #: the numbers of its texts
    thoughts: range  #: those that are reasoning, which a template may leave out
    trained: bool

    def message(self) -> dict[str, Any]:
        content = [{"type": kind, "text": text} if kind == "text" else {"type": kind} for kind, text in self.parts]
        reasoning = {} if self.reasoning is None else {"reasoning_content": self.reasoning}
        return {"role": self.role, "content": content, **reasoning}


def mark_turns(turns: Sequence[Turn], thinks: bool) -> tuple[tuple[MarkedTurn, ...], list[str]]:
    """The marked turns, and the texts by number. `thinks` says that the template acts on <think> tags."""
    texts: list[str] = []
    return tuple(_mark_turn(turn, thinks, texts) for turn in turns), texts


def _mark_turn(turn: Turn, thinks: bool, texts: list[str]) -> MarkedTurn:
    first = len(texts)
    answer = turn.role == "assistant"
    reasoning = _mark(turn.reasoning, _OUTER_NEWLINES, texts) if answer and turn.reasoning else None
    thought = len(texts)
    parts = list(turn.parts)
    # An answer ends with a mark, from which its end token is found.
    if not parts or (answer and isinstance(parts[-1], Slot)):
        parts.append("")
    if answer and thinks and isinstance(parts[0], Slot):  # parts the template's <think> block from the medium
        parts.insert(0, "")
    marked: list[tuple[str, str]] = []
    for place, part in enumerate(parts):
        if isinstance(part, Slot):
            marked.append((part.modality, ""))
            continue
        assert isinstance(part, str), "boxes and references are written as text first"
        visible = _THINKING.get(turn.role) if thinks else None
        if place and not answer:
            visible = _FIRST_NEWLINE
        text = _mark(part, visible, texts, closed=answer or not part)
        if "</think>" in text:
            thought = len(texts) - text.rpartition("</think>")[2].count(MARK[0])
        marked.append(("text", text))
    marks, thoughts = range(first, len(texts)), range(first, thought)
    return MarkedTurn(turn.role, tuple(marked), reasoning, marks, thoughts, trained=answer and not turn.context)


def _mark(text: str, visible: re.Pattern[str] | None, texts: list[str], closed: bool = False) -> str:
    """Moves all but the visible pieces to `texts`. If `closed`, the result ends with a mark, be it of an empty text."""
    pieces = visible.split(text) if visible else [text]
    for place in range(0, len(pieces), 2):
        if pieces[place] or (closed and place == len(pieces) - 1):
            texts.append(pieces[place])
            pieces[place] = MARK.format(len(texts) - 1)
    return "".join(pieces)


_ONE_EXCHANGE = mark_turns([Turn("user", ("",)), Turn("assistant", ("",))], thinks=False)[0]
_ABOUT_AN_IMAGE = mark_turns([Turn("user", (Slot("image"), "")), Turn("assistant", ("",))], thinks=False)[0]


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

        Labelled: what the model would have to write after the generation prompt, up to and with the end token, in
        each answer that is not mere context. Raises Skip.
        """
        marked, texts = mark_turns(turns, self._thinks)
        if self.text_fault:  # only a last answer shows that its end token is not the next turn's start
            raise Skip(BAD_TEMPLATE, self.text_fault)
        try:
            layout = self._layout(marked, prompt)
        except Skip:
            if self.image_fault and any(Slot("image") in turn.parts for turn in turns):
                raise Skip(BAD_TEMPLATE, self.image_fault) from None
            raise
        waiting = iter(media)
        segments: list[Segment] = []
        for item in layout.items:
            if item is None:
                segments += next(waiting)
            else:
                segments.append(Segment(texts[item.number], item.labelled) if isinstance(item, _Gap) else item)
        return segments, layout.stripped

    @cached_property
    def text_fault(self) -> str | None:
        """Why it can hold no conversation at all. Documents do without it."""
        return self._probe(_ONE_EXCHANGE, "a plain question and answer")

    @cached_property
    def image_fault(self) -> str | None:
        """Why it can hold none about an image."""
        return self.text_fault or self._probe(_ABOUT_AN_IMAGE, "a question about an image")

    def _probe(self, turns: tuple[MarkedTurn, ...], what: str) -> str | None:
        remedy = (
            "Set model.chat_template to a .jinja file, or to a model that has one, such as this one's Instruct release"
        )
        if not self._inputs.chat_template:
            return f"the model has no chat template. {remedy}"
        try:
            self._layout(turns, False)
        except Skip as skip:
            return f"{skip}, even for {what}, so the template is at fault and not the data. {remedy}"
        return None

    def end_of_turn_id(self) -> int:
        items = self._layout(_ONE_EXCHANGE, False).items
        return int([item.content for item in items if isinstance(item, Segment) and item.labelled][-1])

    def _lay_out(self, turns: tuple[MarkedTurn, ...], prompt: bool) -> _Layout:
        rendered = self._render(turns, prompt)
        written = [int(number) for number in re.findall(MARK.format("([0-9]+)"), rendered)]
        kept = set(written)
        thoughts = {number for turn in turns for number in turn.thoughts}
        if written != [number for turn in turns for number in turn.marks if number not in thoughts or number in kept]:
            raise Skip("dropped_by_template", "the chat template drops, repeats or reorders text")
        self._check_media(turns, rendered)

        items: list[Segment | _Gap | None] = []
        done = 0
        for turn in (turn for turn in turns if turn.role == "assistant"):
            start, end = self._answer_range(rendered, done, [number for number in turn.marks if number in kept])
            items += self._items(rendered[done:start], False) + self._items(rendered[start:end], turn.trained)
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
            raise Skip("refused_by_template", "the chat template ends an answer without a special token to stop at")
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
        try:
            return self._inputs.tokenizer.apply_chat_template(
                [turn.message() for turn in turns],
                chat_template=self._inputs.chat_template,
                tokenize=False,
                add_generation_prompt=prompt,
            )
        except Exception as error:  # a template's expressions can raise any type
            raise Skip("refused_by_template", f"the chat template raises an error ({error})") from None

    def _check_media(self, turns: Sequence[MarkedTurn], rendered: str) -> None:
        given = [kind for turn in turns for kind, _ in turn.parts if kind != "text"]
        marks = self._inputs.media_marks
        written = [marks[piece] for piece in self._splitter.findall(rendered) if piece in marks]
        if written != given:
            roles = sorted({turn.role for turn in turns if any(kind != "text" for kind, _ in turn.parts)})
            raise Skip(
                "dropped_by_template",
                f"the chat template drops or reorders media (it writes {len(written)} placeholders for the "
                f"{len(given)} in {' and '.join(roles) or 'all'} turns)",
            )


def stop_for_template(error: Exception) -> None:
    """For the start of a run, where a fault of the template is not yet worth a skip."""
    if isinstance(error, Skip) and error.reason == BAD_TEMPLATE:
        raise UserError(f"Cannot use this model on conversations: {error}.") from None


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
