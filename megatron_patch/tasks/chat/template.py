"""Lays a conversation out with the checkpoint's chat template, which sees marks in place of users' text."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from typing import Any

from megatron_patch.data.prefixes import shared_length
from megatron_patch.data.record import Slot, Turn
from megatron_patch.data.skips import BAD_TEMPLATE, Skip
from megatron_patch.errors import UserError
from megatron_patch.models.inputs import ChatInputs
from megatron_patch.models.template_options import THINKING
from megatron_patch.tasks.chat.marks import DEFINED, MARK, MarkedTurn, Marker, unescaped
from megatron_patch.tasks.chat.tokens import Segment

#: Among a sample's counts. The last two are kept only for a template whose prompt can turn thinking on and off.
TOOL_SAMPLES, REASONED, PLAIN = "tool_samples", "reasoned_answers", "plain_answers"

_ONE_EXCHANGE = [Turn("user", ("?",)), Turn("assistant", ("!",))]
_ABOUT_AN_IMAGE = [Turn("user", (Slot("image"), "?")), Turn("assistant", ("!",))]
_MARKS = re.compile(MARK.format("([0-9]+)"))
_END_OF_THOUGHT = re.compile(r"</think>\s*")


@dataclass(frozen=True)
class _Gap:
    """Where the conversation's n-th text goes."""

    number: int
    weight: float


type _Item = Segment | _Gap | None  #: None is the place of the next medium


@dataclass(frozen=True)
class _Layout:
    items: list[_Item]
    counts: Counter[str]


class ChatTemplate:
    def __init__(self, inputs: ChatInputs, control_tokens: Mapping[str, int]) -> None:
        self._inputs = inputs
        self._control_tokens = control_tokens
        longest_first = sorted([*inputs.media_marks, *control_tokens], key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join([MARK.format('[0-9]+'), *map(re.escape, longest_first)])})")
        source = inputs.chat_template or ""
        trims = bool(re.search(r"\b(trim|[lr]?strip)\b", source)) and not inputs.data.keep_whitespace
        self._marker = Marker("</think>" in source, trims, longest_first)
        self._exchange = self._marker.mark(_ONE_EXCHANGE)[0]
        self._layout = lru_cache(maxsize=1024)(self._lay_out)

    def segments(
        self, turns: Sequence[Turn], tools: tuple[str, ...], media: Sequence[list[Segment]], prompt: bool = False
    ) -> tuple[list[Segment], Mapping[str, int]]:
        """The conversation and its counts, such as of the turns in which the template left reasoning out.

        Labelled: what the model would have to write after the generation prompt, up to and with the end token, in
        each answer that is not mere context. Raises Skip.
        """
        marked, texts = self._marker.mark(turns)
        if self.text_fault:  # only a last answer shows that its end token is not the next turn's start
            raise Skip(BAD_TEMPLATE, self.text_fault)
        try:
            layout = self._layout(marked, tools, prompt)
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
                segments.append(Segment(texts[item.number], item.weight) if isinstance(item, _Gap) else item)
        return segments, layout.counts

    @cached_property
    def text_fault(self) -> str | None:
        """Why it can hold no conversation at all. Documents do without it."""
        return self._probe(self._exchange, "a plain question and answer")

    @cached_property
    def image_fault(self) -> str | None:
        """Why it can hold none about an image."""
        return self.text_fault or self._probe(self._marker.mark(_ABOUT_AN_IMAGE)[0], "a question about an image")

    def _probe(self, turns: tuple[MarkedTurn, ...], what: str) -> str | None:
        remedy = (
            "Set model.chat_template to a .jinja file, or to a model that has one, such as this one's Instruct release"
        )
        if not self._inputs.chat_template:
            return f"the model has no chat template. {remedy}"
        try:
            self._layout(turns, (), False)
        except Skip as skip:
            return f"{skip}, even for {what}, so the template is at fault and not the data. {remedy}"
        return None

    def end_of_turn_id(self) -> int:
        items = self._layout(self._exchange, (), False).items
        return int([item.content for item in items if isinstance(item, Segment) and item.weight][-1])

    @cached_property
    def generation_prompt(self) -> str:
        return self._prompt()

    @cached_property
    def _prompts(self) -> tuple[str, str | None]:
        """For an answer with reasoning, and, if nothing but the prompt turns that off, for one without."""
        if THINKING in (self._inputs.chat_template or ""):
            on, off = ({THINKING: value} for value in (True, False))
            is_same_before = self._render(self._exchange, **on) == self._render(self._exchange, **off)
            if is_same_before and self._prompt(**on) != self._prompt(**off):
                return self._prompt(**on), self._prompt(**off)
        return self.generation_prompt, None

    def _prompt(self, **options: Any) -> str:
        question = self._exchange[:1]
        with_prompt, without = (self._render(question, add_generation_prompt=each, **options) for each in (True, False))
        return with_prompt[shared_length(with_prompt, without) :]

    @cached_property
    def _tool_prelude(self) -> str:
        return self._inputs.tool_prelude()

    def _lay_out(self, turns: tuple[MarkedTurn, ...], tools: tuple[str, ...], prompt: bool) -> _Layout:
        uses_tools = bool(tools) or any(turn.calls or turn.role == "tool" for turn in turns)
        rendered = self._render(
            turns,
            prelude=self._tool_prelude if uses_tools else "",
            tools=list(map(self._marker.definition, tools)) or None,
            add_generation_prompt=prompt,
        )
        written = list(map(int, _MARKS.findall(rendered)))
        kept = set(written)
        thoughts = {number for turn in turns for number in turn.thoughts}
        if written != [number for turn in turns for number in turn.marks if number not in thoughts or number in kept]:
            raise Skip("dropped_by_template", "the chat template drops, repeats or reorders text")
        if rendered.count(DEFINED) < len(tools):
            raise Skip("dropped_by_template", "the chat template drops tools' definitions, or writes them as ASCII")
        self._check_media(turns, rendered)

        items: list[_Item] = []
        counts, done = Counter({TOOL_SAMPLES: int(uses_tools)}), 0
        for turn in (turn for turn in turns if turn.role == "assistant"):
            marks = [number for number in turn.marks if number in kept]
            start, kind = self._answer_start(rendered, done, turn, marks)
            end = self._answer_end(rendered, start, turn, marks)
            items += self._items(rendered[done:start]) + self._answer_items(rendered[start:end], turn)
            counts.update([kind] if kind and any(turn.weights) else [])
            counts["stripped_reasoning"] += not kept.issuperset(turn.thoughts)
            done = end
        return _Layout(items + self._items(rendered[done:]), counts)

    def _answer_start(self, rendered: str, after: int, turn: MarkedTurn, marks: list[int]) -> tuple[int, str | None]:
        """Where its labels begin, and what it counts as."""
        first = rendered.index(MARK.format(marks[0]), after)
        thinking, plain = self._prompts
        header = thinking.partition("<think>")[0]
        if not header or (place := rendered.rfind(header, after, first)) < 0:
            if len(marks) == len(turn.calls) and (first := rendered.rfind("<tool_call>", after, first)) < 0:
                raise Skip("refused_by_template", "the chat template does not show where a call begins")
            return first, None
        opening = rendered[place:first]
        if not opening.startswith("<think>", len(header)):
            return place + len(header), None
        if marks[0] in turn.thoughts:
            return place + shared_length(opening, thinking), plain and REASONED
        if plain and opening.startswith(plain):  # to label its empty block would teach the model to stop reasoning
            return place + len(plain), PLAIN
        start = place + shared_length(opening, thinking)
        return start, "empty_reasoning" if "</think>" in rendered[start:first] else None

    def _answer_end(self, rendered: str, start: int, turn: MarkedTurn, marks: list[int]) -> int:
        last = MARK.format(marks[-1])
        for found in self._splitter.finditer(rendered, rendered.index(last, start) + len(last)):
            if found[0] not in self._control_tokens:
                break
            if not turn.calls or self._control_tokens[found[0]] == self.end_of_turn_id():  # a call's tags may be tokens
                return found.end()
        raise Skip("refused_by_template", "the chat template ends an answer without a special token to stop at")

    def _answer_items(self, rendered: str, turn: MarkedTurn) -> list[_Item]:
        """What the template writes has the weight of the text after it, but the end of reasoning has that before."""
        pieces = _MARKS.split(rendered)
        numbers = [turn.marks.start - 1, *map(int, pieces[1::2]), turn.marks.stop]
        items: list[_Item] = []
        for text, (before, after) in zip(pieces[::2], pairwise(numbers), strict=True):
            cut = found.end() if (found := _END_OF_THOUGHT.search(text)) else 0
            items += self._items(text[:cut], turn.weight_of(before)) + self._items(text[cut:], turn.weight_of(after))
            items.append(_Gap(after, turn.weight_of(after)))
        return _without_labels_around_media(items[:-1])

    def _items(self, rendered: str, weight: float = 0.0) -> list[_Item]:
        items: list[_Item] = []
        for piece in filter(None, self._splitter.split(rendered)):
            if piece in self._inputs.media_marks:
                items.append(None)
            elif found := _MARKS.fullmatch(piece):
                items.append(_Gap(int(found[1]), weight))
            else:
                items.append(Segment(self._control_tokens.get(piece, unescaped(piece)), weight))
        return items

    def _render(self, turns: Sequence[MarkedTurn], **variables: Any) -> str:
        try:
            return self._inputs.render([turn.message() for turn in turns], **variables)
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


def _without_labels_around_media(items: list[_Item]) -> list[_Item]:
    """What the template writes between two texts for a medium in an answer is not trained."""
    result: list[_Item] = []
    for _, group in groupby(items, lambda item: isinstance(item, _Gap)):
        run = list(group)
        has_medium = None in run
        result += [Segment(item.content) if has_medium and isinstance(item, Segment) else item for item in run]
    return result
