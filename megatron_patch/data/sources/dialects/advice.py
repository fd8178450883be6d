"""Guesses the options that would read a row, for the messages that reject it."""

import re
import shlex
from collections.abc import Collection
from string import ascii_uppercase as LETTERS

from megatron_patch.data.sources.draft import MEDIA_FIELDS, image_options, looks_like_media
from megatron_patch.data.sources.fields import PROMPTS, RESPONSES, Fields, as_id, as_list
from megatron_patch.data.sources.row import RowError

_OPTION_LISTS = ("choices", "options", "candidates", "multiple_choices")
_BACKGROUND = ("context", "passage")
_ONE_OPTION = re.compile(r"(option|choice|opt?|ans|answer|ending|candidate)[_ ]?[a-j\d]|a\d")
_BOOKKEEPING = re.compile(r"(.*_)?(u?u?id|idx|index|split|source|url|width|height)")


def refuse_prompt_extras(row: Fields) -> None:
    """The answer depends on these, and each dataset has its own way to show them."""
    if extras := [name for name in (*_OPTION_LISTS, *_BACKGROUND, "hint", *_option_columns(row.left)) if row.has(name)]:
        raise RowError("question in several fields", f"`{extras[0]}` belongs in the question. {options_to_try(row)}")


def _option_columns(names: Collection[str]) -> list[str]:
    if "a" in names and "b" in names:
        return [letter for letter in "abcdefghij" if letter in names]
    found = sorted(filter(_ONE_OPTION.fullmatch, names))
    return found if len(found) > 1 else [name for name in found if name.startswith(("option", "choice"))]


def options_to_try(row: Fields) -> str:
    media = [name for name, value in row.given.items() if looks_like_media(value)]
    columns, listed = _option_columns(row.given), next((name for name in _OPTION_LISTS if name in row.given), None)
    free = [name for name in row.given if name not in (*media, *MEDIA_FIELDS, *columns, listed, *_BACKGROUND, "hint")]
    free = [name for name in free if not _BOOKKEEPING.fullmatch(name)] or ["COLUMN"]
    texts = [name for name in free if isinstance(row.given.get(name), str)]
    asked = next((name for name in (*PROMPTS, "q", "input", "user") if name in free), None)
    answers = ("answer", "answers", *RESPONSES, "label", "target", "a", "assistant")
    answer = next((name for name in answers if name in free), ([t for t in texts if t != asked] or free)[-1])
    asked = asked or next((name for name in texts if name != answer), None)
    lines = [f"{{{name}}}" for name in (*_BACKGROUND, asked) if name in row.given] or ["Describe this."]
    value, options = row.given.get(answer), as_list(row.given.get(listed or ""))
    is_index = bool(columns or listed) and (as_id(value) or "").isdigit() and value not in options
    is_from_one = is_index and bool(columns) and columns[0].endswith("1")
    lines += [
        f"{name[-1] if is_from_one else letter}. {{{name}}}" for letter, name in zip(LETTERS, columns, strict=False)
    ]
    lines += [f"{{{listed}:options}}"] if listed else []
    lines += ["{hint}"] if "hint" in row.given else []
    if isinstance(value, list) and len(value) > 1 and answer != "answers":
        answer += ":json"
    marker = "<image>" if media and "<image>" not in str(row.given.get(asked or "")) else ""
    question, answer = marker + r"\n".join(lines), answer + ":letter" * (is_index and not is_from_one)
    line = f"--question {shlex.quote(question)} --answer {shlex.quote(f'{{{answer}}}')}"
    line += f" {image_options(media)}" if media and set(media).isdisjoint(MEDIA_FIELDS) else ""
    return f"Name the columns, as in: {line[:1000]} (for `train`, the keys data.question, data.answer and data.image)."
