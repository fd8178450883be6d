"""The conversation styles of OpenGVLab's checkpoints, as chat templates."""

import json
from dataclasses import dataclass, replace
from typing import Any

from megatron_patch.data.record import Slot, Turn

IMAGE_START, IMAGE_END, CONTEXT, VIDEO = "<img>", "</img>", "<IMG_CONTEXT>", "<video>"

_SYSTEM_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
_SYSTEM_2_5 = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
)


@dataclass(frozen=True)
class Style:
    header: str = "<|im_start|>{}\n"  #: around the role
    end_token: str = "<|im_end|>"
    after_end: str = ""
    system: str = _SYSTEM_2  #: unless the conversation has a system turn
    bos: bool | None = False  #: None leaves it to the tokenizer
    strips: bool = False  #: questions and answers, of their outer whitespace

    @property
    def tokens(self) -> set[str]:
        headers = (self.header.format(role) for role in ("system", "user", "assistant"))
        return {self.end_token, *(header[: header.index(">") + 1] for header in headers)}

    def starts_with_bos(self, tokenizer: Any) -> bool:
        return adds_bos(tokenizer) if self.bos is None else self.bos and tokenizer.bos_token_id is not None


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.encode("")[:1] == [tokenizer.bos_token_id]


STYLES = {
    "Hermes-2": Style(),
    "internlm2-chat": Style(bos=True, strips=True),
    "phi3-chat": Style(header="<|{}|>\n", end_token="<|end|>", bos=True),
    "internvl2_5": Style(after_end="\n", system=_SYSTEM_2_5, bos=None),
}

# Turns each message's parts into one text. The newline after an image is InternVL's custom; after a video it has none.
_MEDIA = """\
{%- set joined = namespace(messages=[], text='') -%}
{%- for turn in messages -%}
  {%- if turn.content is string or not turn.content -%}
    {%- set joined.text = turn.content or '' -%}
  {%- else -%}
    {%- set joined.text = '' -%}
    {%- for part in turn.content -%}
      {%- set before = none if loop.first else loop.previtem.type -%}
      {%- set new_line = part.type == 'text' and part.text.startswith('\\n') -%}
      {%- if NEWLINE and before not in (none, 'text', 'video') and not new_line and turn.role != 'assistant' -%}
        {%- set joined.text = joined.text + '\\n' -%}
      {%- endif -%}
      {%- if part.type == 'text' -%}
        {%- set joined.text = joined.text + (part.text[1:] if before == 'video' and new_line else part.text) -%}
      {%- else -%}
        {%- set joined.text = joined.text + ('<video>' if part.type == 'video' else '<IMG_CONTEXT>') -%}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {%- set joined.messages = joined.messages + [dict(turn, content=joined.text)] -%}
{%- endfor -%}
{%- set messages = joined.messages %}
"""


def arranged(turns: list[Turn], style: Style) -> list[Turn]:
    """What OpenGVLab's trainer does to a conversation. It leaves out an answer that comes before any question."""
    first = next((place for place, turn in enumerate(turns) if turn.role != "system"), None)
    if first is not None and turns[first].role == "assistant" and not _has_more_than_text(turns[first]):
        turns = turns[:first] + turns[first + 1 :]
    return [_arranged_turn(turn, style) for turn in turns]


def _has_more_than_text(turn: Turn) -> bool:
    return bool(turn.calls) or any(isinstance(part, Slot) for part in turn.parts)


def _arranged_turn(turn: Turn, style: Style) -> Turn:
    parts = list(turn.parts)
    match parts:
        case [Slot("image"), str(text)] if turn.role == "user" and not text.startswith("\n"):
            parts[1] = "\n" + text  # an image that the annotation did not mark comes first, on a line of its own
    if style.strips and turn.role in ("user", "assistant") and parts and not turn.calls:
        parts[0] = parts[0].lstrip() if isinstance(parts[0], str) else parts[0]
        parts[-1] = parts[-1].rstrip() if isinstance(parts[-1], str) else parts[-1]
    return replace(turn, parts=tuple(parts))


def with_media(text_template: str, newline: bool = True) -> str:
    """Lets a language model's template take images and videos.

    With `newline`, an image that more follows is followed by a newline, whether or not the text has one.
    """
    return _MEDIA.replace("NEWLINE and ", "" if newline else "false and ") + text_template


def chat_template(style_name: str, bos: str = "", newline: bool = True) -> str:
    return with_media(text_template(style_name, bos), newline)


def text_template(style_name: str, bos: str) -> str:
    """For messages whose content is one text."""
    style = STYLES[style_name]
    end = style.end_token + style.after_end
    before_role, after_role = style.header.split("{}")
    content = "(turn.content if turn.role == 'system' else turn.content | trim)" if style.strips else "turn.content"
    lines = [
        _write(_quoted(bos)),
        "{%- if messages[0].role != 'system' -%}",
        _write(_quoted(style.header.format("system") + style.system + end)),
        "{%- endif -%}",
        "{%- for turn in messages -%}",
        _write(_quoted(before_role), "turn.role", _quoted(after_role), content, _quoted(end)),
        "{%- endfor -%}",
        "{%- if add_generation_prompt -%}",
        _write(_quoted(style.header.format("assistant"))),
        "{%- endif -%}",
    ]
    return "\n".join(lines)


def style_of(template: str | None) -> str | None:
    """The style whose `chat_template` this is, with whatever BOS."""
    endings = {name: chat_template(name).partition(_write(_quoted("")))[2] for name in STYLES}
    return next((name for name, ending in endings.items() if (template or "").rstrip().endswith(ending)), None)


def _write(*expressions: str) -> str:
    return f"{{{{- {' + '.join(expressions)} -}}}}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
