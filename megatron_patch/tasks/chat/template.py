"""Lays a conversation out with the checkpoint's chat template.

The template sees a numbered mark in place of each text. So it cannot alter or strip users' text, that text cannot pose
as the template's, and the place of every answer is known without counting header tokens.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from jinja2 import TemplateError

from megatron_patch.data.record import Slot, Turn
from megatron_patch.errors import UserError
from megatron_patch.tasks.chat.inputs import ChatInputs
from megatron_patch.tasks.chat.tokens import Segment

#: Each turn's role and the kinds of its parts: "text", "image" or "video".
type Shape = tuple[tuple[str, tuple[str, ...]], ...]

_MARK = "\ue000{}\ue001"  # private-use characters
_ONE_EXCHANGE: Shape = (("user", ("text",)), ("assistant", ("text",)))


@dataclass(frozen=True)
class _Gap:
    """Where the conversation's n-th text goes."""

    number: int
    labelled: bool


class ChatTemplate:
    def __init__(self, inputs: ChatInputs, control_tokens: Mapping[str, int]) -> None:
        self._inputs = inputs
        self._control_tokens = control_tokens
        self._modalities = {token_id: modality for modality, token_id in inputs.placeholder_ids.items()}
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join([_MARK.format('[0-9]+'), *map(re.escape, longest_first)])})")
        self._layout = lru_cache(maxsize=1024)(self._lay_out)

    def segments(self, turns: Sequence[Turn]) -> list[Segment]:
        """Labelled: each assistant turn's text and its end token. Each medium is one placeholder."""
        texts: list[str] = []
        shape = []
        for turn in turns:
            parts = list(turn.parts)
            if not parts or (turn.role == "assistant" and isinstance(parts[-1], Slot)):
                parts.append("")  # the mark from which the turn's end token is found
            texts += [part for part in parts if isinstance(part, str)]
            shape.append((turn.role, tuple("text" if isinstance(part, str) else part.modality for part in parts)))
        layout = self._layout(tuple(shape))
        self._layout(_ONE_EXCHANGE)  # only a last answer shows that its end token is not the next turn's start
        return [Segment(texts[item.number], item.labelled) if isinstance(item, _Gap) else item for item in layout]

    def _lay_out(self, shape: Shape) -> list[Segment | _Gap]:
        gaps: dict[str, _Gap] = {}
        answer_ends = set()
        messages = []
        for role, kinds in shape:
            content = []
            for kind in kinds:
                if kind == "text":
                    mark = _MARK.format(len(gaps))
                    gaps[mark] = _Gap(len(gaps), labelled=role == "assistant")
                content.append({"type": kind, "text": mark} if kind == "text" else {"type": kind})
            if role == "assistant":
                answer_ends.add(mark)
            messages.append({"role": role, "content": content})

        layout: list[Segment | _Gap] = []
        closing = False  # between an answer's last text and its end token
        for item in filter(None, self._splitter.split(self._render(messages))):
            if item in gaps:
                if closing:
                    break
                layout.append(gaps[item])
                closing = item in answer_ends
            else:
                layout.append(Segment(self._control_tokens.get(item, item), labelled=closing))
                closing = closing and item not in self._control_tokens
        if closing:
            raise UserError("the chat template ends an assistant turn without a special token to stop at")
        if [item for item in layout if isinstance(item, _Gap)] != list(gaps.values()):
            raise UserError("the chat template drops, repeats or reorders some of its text")
        self._check_media(shape, layout)
        return layout

    def _render(self, messages: list[dict]) -> str:
        if not self._inputs.chat_template:
            raise UserError("the checkpoint has no chat template")
        try:
            return self._inputs.tokenizer.apply_chat_template(
                messages, chat_template=self._inputs.chat_template, tokenize=False
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"the chat template refuses it ({error})") from None

    def _check_media(self, shape: Shape, layout: list[Segment | _Gap]) -> None:
        given = [kind for _, kinds in shape for kind in kinds if kind != "text"]
        tokens = [item.content for item in layout if isinstance(item, Segment) and isinstance(item.content, int)]
        written = [self._modalities[token] for token in tokens if token in self._modalities]
        if written != given:
            roles = sorted({role for role, kinds in shape if set(kinds) != {"text"}})
            raise UserError(
                f"the chat template drops or reorders its media: it writes {len(written)} placeholders for the "
                f"{len(given)} in its {' and '.join(roles)} turns"
            )
