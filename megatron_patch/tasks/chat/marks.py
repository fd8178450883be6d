"""What a chat template is shown of a conversation: its structure, with a numbered mark in place of each text.

So users' text cannot pose as the template's, and the place of every answer is known without counting header tokens.
Only what templates act on stays in view: <think> tags, and the white space that they trim.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_patch.data.record import Call, Slot, Turn, Weight

MARK = "\ue000{}\ue001"  # private-use characters
ESCAPE = "\ue002{}\ue003"  # around a character's number
DEFINED = ESCAPE.format("")  #: stands for nothing, and shows that a tool's definition was written
_ESCAPED = re.compile(ESCAPE.format("([0-9]*)"))

type _Weighted = list[tuple[str, float]]  #: the pieces of one text


@dataclass(frozen=True)
class MarkedTurn:
    role: str
    parts: tuple[tuple[str, str], ...]  #: "text" and its marks, or "image" or "video" and nothing
    reasoning: str | None
    calls: tuple[tuple[str, str], ...]  #: each one's name after an empty mark, and its arguments as JSON
    marks: range  #: the numbers of its texts
    thoughts: range  #: those that are reasoning, which a template may leave out
    weights: tuple[float, ...]  #: at its start, of each mark, and at its end. All are zero unless it is trained

    def message(self) -> dict[str, Any]:
        content = [{"type": kind, "text": text} if kind == "text" else {"type": kind} for kind, text in self.parts]
        message: dict[str, Any] = {"role": self.role, "content": content or ""}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            functions = ({"name": name, "arguments": json.loads(arguments)} for name, arguments in self.calls)
            message["tool_calls"] = [{"type": "function", "function": each} for each in functions]
        return message

    def weight_of(self, mark: int) -> float:
        """The numbers just outside its own stand for its start and its end."""
        return self.weights[mark - self.marks.start + 1]


class Marker:
    def __init__(self, thinks: bool, trims: bool, tokens: Iterable[str]) -> None:
        """For a template that acts on <think> tags, or on outer white space, and whose text is split at `tokens`."""
        self._thinks = thinks
        space = r"\s" if trims else r"\n"
        start, end = rf"\A{space}+", rf"(?<!{space}){space}+\Z"
        outer = [start, end] if trims else []
        tags = rf"(?:(?<!{space}){space}+)?</?think>{space}*"
        responses = rf"\A{space}*<tool_response>|</tool_response>{space}*\Z"
        self._in_reasoning = _either(start, end)
        self._in_answer = _either(tags, start, *outer) if thinks else _either(*outer)
        self._in_question = _either(responses, *outer) if thinks else _either(*outer)
        newline = r"\A\n"  # some templates add one after a medium, unless the text has it
        self._after_medium = self._in_question if trims else _either(newline)
        edges = {each[at] for each in (*tokens, MARK, ESCAPE) for at in (0, -1)}
        self._escapes = {ord(character): ESCAPE.format(ord(character)) for character in edges}

    def mark(self, turns: Sequence[Turn]) -> tuple[tuple[MarkedTurn, ...], list[str]]:
        """The marked turns, and the texts by number."""
        texts: _Weighted = []
        return tuple(self._turn(turn, texts) for turn in turns), [text for text, _ in texts]

    def definition(self, tool: str) -> dict[str, Any]:
        shown = self._with_escapes(json.loads(tool))
        shown["function"]["name"] += DEFINED
        return shown

    def _call(self, call: Call, weight: float, texts: _Weighted) -> tuple[str, str]:
        name, arguments = self._with_escapes([call.name, json.loads(call.arguments)])
        return _add("", weight, texts) + name, json.dumps(arguments)

    def _with_escapes(self, value: Any) -> Any:
        """Templates take definitions and arguments apart, so these stay in view. No token can begin or end in them."""
        if isinstance(value, dict):
            return {self._with_escapes(key): self._with_escapes(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._with_escapes, value))
        return value.translate(self._escapes) if isinstance(value, str) else value

    def _turn(self, turn: Turn, texts: _Weighted) -> MarkedTurn:
        first, answer = len(texts), turn.role == "assistant"
        parts, opening, closing = _weighted_parts(turn)
        reasoning = _mark([(turn.reasoning, opening)], self._in_reasoning, texts) if answer and turn.reasoning else None
        thought = len(texts)
        marked: list[tuple[str, str]] = []
        if answer and self._thinks and isinstance(parts[0], Slot):  # parts the <think> block from the medium
            marked.append(("text", _add("", opening, texts)))
        for place, part in enumerate(parts):
            if isinstance(part, Slot):
                marked.append((part.modality, ""))
                continue
            visible = self._in_answer if answer else self._after_medium if place else self._in_question
            text = _mark(part, visible, texts)
            is_after_medium = len(parts) > 1
            if answer and place == len(parts) - 1 and (is_after_medium or not turn.calls):
                text = _with_a_mark(text, closing, texts, is_after_medium)
            if "</think>" in text:
                thought = len(texts) - text.rpartition("</think>")[2].count(MARK[0])
            marked.append(("text", text))
        calls = tuple(self._call(call, closing, texts) for call in turn.calls)
        if calls and marked == [("text", "")]:  # to a template, a list that holds an empty text is content
            marked = []
        marks, weights = range(first, len(texts)), (opening, *(weight for _, weight in texts[first:]), closing)
        return MarkedTurn(turn.role, tuple(marked), reasoning, calls, marks, range(first, thought), weights)


def unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: chr(int(found[1])) if found[1] else "", text)


def _either(*patterns: str) -> re.Pattern[str] | None:
    return re.compile(f"({'|'.join(patterns)})") if patterns else None


def _weighted_parts(turn: Turn) -> tuple[list[Slot | _Weighted], float, float]:
    """With the weights at its start and at its end. There is at least one part, and an answer's last is a text."""
    opening = weight = turn.weight * turn.is_trained
    parts: list[Slot | _Weighted] = []
    for part in turn.parts:
        assert isinstance(part, str | Slot | Weight), "boxes and references are written as text first"
        if isinstance(part, Weight):
            weight = part.factor * turn.is_trained
        elif isinstance(part, Slot):
            parts.append(part)
        elif parts and not isinstance(parts[-1], Slot):
            parts[-1].append((part, weight))
        else:
            parts.append([(part, weight)])
    if not parts or (turn.role == "assistant" and isinstance(parts[-1], Slot)):
        parts.append([])
    return parts, opening, weight


def _add(text: str, weight: float, texts: _Weighted) -> str:
    texts.append((text, weight))
    return MARK.format(len(texts) - 1)


def _mark(pieces: _Weighted, visible: re.Pattern[str] | None, texts: _Weighted) -> str:
    """Moves all but what is `visible` to `texts`, with a mark for each weight."""
    whole = "".join(text for text, _ in pieces)
    marked, start = [], 0
    for place, stretch in enumerate(visible.split(whole) if visible else [whole]):
        if place % 2:
            marked.append(stretch)
        else:
            offset = start
            for text, weight in pieces:
                if own := text[max(offset, 0) : max(offset + len(stretch), 0)]:
                    marked.append(_add(own, weight, texts))
                offset -= len(text)
        start += len(stretch)
    return "".join(marked)


def _with_a_mark(text: str, weight: float, texts: _Weighted, is_after_medium: bool) -> str:
    """An answer's end token is found from its last mark, so one must follow its media and its reasoning."""
    if MARK[0] in text.rpartition("</think>")[2]:
        return text
    # Templates take newlines from the start of an answer, and any white space from its end.
    place = len(body := text.rstrip())
    if body.endswith("</think>") or not (body or is_after_medium):
        place = len(text) - len(text[place:].lstrip("\n"))
    return text[:place] + _add("", weight, texts) + text[place:]
