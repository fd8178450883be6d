"""What a chat template is shown of a conversation: its structure, with a numbered mark in place of each text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron_patch.data.record import Slot, Turn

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
    role: str
    parts: tuple[tuple[str, str], ...]  #: "text" and its marks, or "image" or "video" and nothing
    reasoning: str | None
    marks: range  #: the numbers of its texts
    thoughts: range  #: those that are reasoning, which a template may leave out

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
    return MarkedTurn(turn.role, tuple(marked), reasoning, range(first, len(texts)), range(first, thought))


def _mark(text: str, visible: re.Pattern[str] | None, texts: list[str], closed: bool = False) -> str:
    """Moves all but the visible pieces to `texts`. If `closed`, the result ends with a mark, be it of an empty text."""
    pieces = visible.split(text) if visible else [text]
    for place in range(0, len(pieces), 2):
        if pieces[place] or (closed and place == len(pieces) - 1):
            texts.append(pieces[place])
            pieces[place] = MARK.format(len(texts) - 1)
    return "".join(pieces)
