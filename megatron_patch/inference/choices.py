"""Which option of a multiple-choice question a free answer picks."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from megatron_patch.inference.matching import normalised

if TYPE_CHECKING:
    from megatron_patch.inference.scoring import Answered

#: For a question whose options are in its image.
_UNLISTED = dict.fromkeys("ABCDEFGHIJ", "")

_MARKER = re.compile(r"(^[ \t]*|(?<=[\s:,;]))\(?([A-Z])[.):][ \t]+(?=\S)", re.MULTILINE)
_SEPARATOR = re.compile(r"(?:[,;/&\n\u3001\uff0c]|\band\b|(?<=\b[A-Z]) (?=[A-Z]\b)|(?<=\)) ?(?=\())")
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
    """None if no reference names an option. An answer must name just the options that a reference names."""
    listed = options_in(row.question)
    options, read_one = (listed, chosen_option) if listed else (_UNLISTED, _named_outright)
    right = [_several(reference, options) or {read_one(reference, options)} for reference in row.references]
    if not (right := [letters for letters in right if letters != {None}]):
        return None
    return float((_several(row.answer, options) or {chosen_option(row.answer, options)}) in right)


def options_in(question: str) -> dict[str, str]:
    """By letter. Of several lists, as after worked examples, the last; and one within a line only if all are so."""
    markers, on_lines, within_line = list(_MARKER.finditer(question)), {}, {}
    while markers:
        own = _list_from(markers)
        markers = markers[markers.index(own[-1]) + 1 :]
        ends = [*(marker.start() for marker in own[1:]), len(question)]
        texts = {each[2]: question[each.end() : end].partition("\n")[0] for each, end in zip(own, ends, strict=True)}
        if len(own) < 2 or texts["A"].strip() in ("or", "and"):
            continue
        if any(map(_begins_line, own[1:])):
            on_lines = texts
        else:  # an instruction may follow the last option
            within_line = texts | {own[-1][2]: re.split(r"(?<=\w\w)[.?!] +(?=[A-Z])", texts[own[-1][2]])[0]}
    return {letter: text.strip().rstrip(",;") for letter, text in (on_lines or within_line).items()}


def _list_from(markers: list[re.Match[str]]) -> list[re.Match[str]]:
    """The first, and if it is A, then B, C and so on: each on a line of its own, or else on that of the one before."""
    own = markers[:1]
    while own[0][2] == "A":
        last = own[-1]
        later = markers[markers.index(last) + 1 :]
        below = [each for each in later if _begins_line(each)][:1]
        beside = [each for each in later if "\n" not in last.string[last.end() : each.start()]]
        if not (following := [each for each in (*below, *beside) if ord(each[2]) == ord(last[2]) + 1]):
            break
        own.append(following[0])
    return own


def _begins_line(marker: re.Match[str]) -> bool:
    return marker.string[marker.start() - 1 : marker.start()] in ("", "\n")


def _several(answer: str, options: Mapping[str, str]) -> set[str | None]:
    """Those of "A, C", "AC" or "The answer is A and C". Empty unless the answer is such a list."""
    if _named_alone(answer, options):  # an option may itself read "A and C"
        return set()
    run = answer.strip(" .\n")
    is_run = any(options.values()) and re.fullmatch(r"[A-Z]+", run) and len(set(run)) == len(run)
    parts = list(run) if is_run else [part for part in _SEPARATOR.split(answer) if part.strip()]
    if len(parts) < 2:
        return set()
    first = _named_outright(parts[0], options)
    letters = {first, *(_named_alone(part, options) for part in parts[1:])}
    return set() if None in letters else letters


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
    return _named_alone(answer, options) or _last(_STATED, answer, options)


def _named_alone(answer: str, options: Mapping[str, str]) -> str | None:
    """By its letter, its text or both, and nothing else."""
    if (only := _ONLY_LETTER.fullmatch(answer)) and only[1].upper() in options:
        return only[1].upper()
    for plain in (str.strip, normalised):  # options may differ in nothing but case or an article
        for letter, text in options.items():
            if plain(text) and plain(text) == plain(answer):
                return letter
    both = (letter for letter, text in options.items() if normalised(f"{letter}. {text}") == normalised(answer))
    return next(both, None) if any(options.values()) else None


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
