"""Guesses the options that would read a row, for the messages that reject it."""

import re
import shlex
from collections.abc import Collection
from string import ascii_uppercase as LETTERS

from megatron_patch.data.sources.draft import MEDIA_FIELDS, looks_like_media
from megatron_patch.data.sources.fields import PROMPTS, RESPONSES, Fields, as_id, as_list
from megatron_patch.data.sources.row import RowError

_OPTION_LISTS = ("choices", "options", "candidates", "multiple_choices")
_BACKGROUND = ("context", "passage")
_ONE_OPTION = re.compile(r"(option|choice|opt?|ans|answer|ending|candidate)[_ ]?[a-j\d]|a\d")
_BOOKKEEPING = re.compile(r"(.*_)?(u?u?id|idx|index|split|source|url|width|height)")
GRPO = "Prompts without answers, as for GRPO, are not trained on."
#: Columns of rows in no dialect, and what such rows are for.
_OTHER_TRAINING = {
    **dict.fromkeys(("reward_model", "ground_truth"), "GRPO"),
    **dict.fromkeys(("completions", "step_labels"), "a reward model"),
}


def other_training(row: Fields) -> str:
    """A sentence and a space, or nothing."""
    if name := next(filter(row.has, _OTHER_TRAINING), None):
        return f"With `{name}` it seems to be for {_OTHER_TRAINING[name]}, which is not supported. "
    return f"{GRPO} " if row.has(*PROMPTS) and not row.has("label") else ""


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
    others = [name for name in row.given if name not in (*media, *MEDIA_FIELDS, *_OPTION_LISTS)]
    others = [name for name in others if not _BOOKKEEPING.fullmatch(name)] or ["COLUMN"]
    answer = next((name for name in ("answer", "answers", *RESPONSES, "label") if name in others), others[-1])
    asked = next((name for name in PROMPTS if name in others), others[0])
    lines = [f"{{{name}}}" for name in (*_BACKGROUND, asked, "hint") if name in others and name != answer]
    options, answer_format = _options(row, row.given.get(answer))
    question = r"\n".join([*lines, *options]) or "Describe this."
    line = shlex.join(["--question", question, "--answer", f"{{{answer}{answer_format}}}"])
    if media and set(media).isdisjoint(MEDIA_FIELDS):
        line += "".join(f" --image {shlex.quote(name)}" for name in media)
    return f"Name the columns, as in: {line[:1000]} (for `train`, the keys data.question, data.answer and data.image)."


def _options(row: Fields, answer: object) -> tuple[list[str], str]:
    """The question's lines that show the options, and the format that makes the answer one of their labels."""
    is_number = (as_id(answer) or "").isdigit()
    if listed := next((name for name in _OPTION_LISTS if name in row.given), None):
        is_index = is_number and answer not in as_list(row.given[listed])
        return [f"{{{listed}:options}}"], ":letter" if is_index else ""
    columns = _option_columns(row.given)
    if is_number and all(name[-1].isdigit() for name in columns):  # they may count from 0 or from 1
        return [f"{name[-1]}. {{{name}}}" for name in columns], ""
    lines = [f"{letter}. {{{name}}}" for letter, name in zip(LETTERS, columns, strict=False)]
    return lines, ":letter" if is_number else ""
