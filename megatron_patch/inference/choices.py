"""Which option of a multiple-choice question a free answer picks."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from megatron_patch.inference.matching import normalised

if TYPE_CHECKING:
    from megatron_patch.inference.scoring import Answered

#: For a question whose options are in its image, or are not on lines of their own.
_UNLISTED = dict.fromkeys("ABCDEFGHIJ", "")

_OPTION = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(\S.*)", re.MULTILINE)
_ONLY_LETTER = re.compile(r"""[\s(\[*"'`]*([A-Za-z])[\s)\]*"'`.,:;!]*""")
#: Not the article in "A dog", nor the pronoun in "I think".
_CAPITAL = r"(?![AI] (?!(?:is|and|or|because|since|as|seems|would be)\b)\w|I['\u2019])([A-Z])(?![A-Za-z0-9]|[-.]\w)"
_STATED = re.compile(
    rf"""(?i:\b(?:answer|choice|option)[*\s]*(?:is\b|:)[:\s*"'`(\[]*(?:option\s*\(?)?|\\boxed\{{|<answer>\s*)"""
    rf"""(?:{_CAPITAL}|([a-z])(?=[)\].*]*\s*$|\)))"""
)
_BRACKETED = re.compile(r"\(([A-Z])\)|(?<!\w)\(([a-z])\)")
_LEADING = re.compile(r"\A[\s*]*([A-Za-z])[.):]\**\s")
_LONE = re.compile(rf"(?<![A-Za-z0-9\u00b0])(?<!\w[-.]){_CAPITAL}")


def choice_accuracy(row: "Answered") -> float | None:
    """None if no reference names an option. An answer that names none is wrong."""
    options = options_in(row.question)
    if options:
        right = {chosen_option(reference, options) for reference in row.references}
    else:
        right = {_named_outright(reference, _UNLISTED) for reference in row.references}
    if not (right := right - {None}):
        return None
    return float(chosen_option(row.answer, options or _UNLISTED) in right)


def options_in(question: str) -> dict[str, str]:
    """By letter. Of several lists, as after worked examples, the last."""
    lists: list[dict[str, str]] = []
    for letter, text in _OPTION.findall(question):
        if letter == "A":
            lists.append({})
        if lists:
            lists[-1][letter] = text.strip()
    return next((options for options in reversed(lists) if len(options) > 1), {})


def chosen_option(answer: str, options: Mapping[str, str]) -> str | None:
    """Failing a plain statement, in MMMU's order: the last letter in brackets, lone letter, or text of an option."""
    return (
        _named_outright(answer, options)
        or _last(_BRACKETED, answer, options)
        or _last(_LEADING, answer, options)
        or _last(_LONE, _without_options(answer, options), options)
        or _last_quoted(answer, options)
    )


def _named_outright(answer: str, options: Mapping[str, str]) -> str | None:
    if (only := _ONLY_LETTER.fullmatch(answer)) and only[1].upper() in options:
        return only[1].upper()
    for plain in (str.strip, normalised):  # options may differ in nothing but case or an article
        for letter, text in options.items():
            if plain(text) and plain(text) == plain(answer):
                return letter
    return _last(_STATED, answer, options)


def _last(pattern: re.Pattern[str], answer: str, options: Mapping[str, str]) -> str | None:
    letters = ["".join(found.groups("")).upper() for found in pattern.finditer(answer)]
    return next((letter for letter in reversed(letters) if letter in options), None)


def _without_options(answer: str, options: Mapping[str, str]) -> str:
    """The C of an option "vitamin C" names no option."""
    for text in options.values():
        if " " in text:
            answer = re.sub(re.escape(text.rstrip(".")), "_", answer, flags=re.IGNORECASE)
    return answer


def _last_quoted(answer: str, options: Mapping[str, str]) -> str | None:
    """Of "red" and "dark red", which end together, the longer."""
    said, found = f" {normalised(answer)} ", []
    for letter, text in options.items():
        if (words := normalised(text)) and (start := said.rfind(f" {words} ")) >= 0:
            is_negated = words[0].isdigit() and said[:start].endswith(" -")
            found += [] if is_negated else [(start + len(words), len(words), letter)]
    return max(found)[2] if found else None
