"""Rewrites a row by the columns that the user names, so that it can be read as a question and its answer."""

import re
from collections import Counter
from dataclasses import replace
from string import ascii_uppercase as LETTERS
from typing import Any

from megatron_patch.data.record import Slot, Turn
from megatron_patch.data.sources.dialects.content import PLACEHOLDER, Filled
from megatron_patch.data.sources.dialects.conversation import ANSWERS, WEIGHTS
from megatron_patch.data.sources.dialects.documents import CAPTIONS, TEXTS
from megatron_patch.data.sources.draft import MEDIA_FIELDS, Draft, RowMedia, require_no_stray_media
from megatron_patch.data.sources.fields import PROMPTS, REASONING, RESPONSES, Fields, as_id, as_json, is_empty, show
from megatron_patch.data.sources.literals import unpack
from megatron_patch.data.sources.placement import IMAGE, VIDEO, LiteralText, Piece, split_markers
from megatron_patch.data.sources.reading import Columns, Field, Template, parse_template
from megatron_patch.data.sources.row import RowError
from megatron_patch.registry import DIALECTS

_MARKER = re.compile("<image>|<video>")
_STEP = re.compile(r"\[(.+?)\]|\.([^.[]+)")
_JSON_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|(?i:true|false)")


def fill_turns(row: Fields, columns: Columns, media: RowMedia, changes: Counter[str]) -> None:
    """Leaves in the row only what makes its two turns."""
    _refuse_unfilled_columns(row, columns)
    named = columns.in_templates
    row.left = {name: value for name, value in row.left.items() if name not in named}
    if not (media.images or media.videos or columns.images):
        require_no_stray_media(row)
    filler = _Filler(row, media, is_marked=bool(_MARKER.search(columns.question or "")))
    kept = _moved(row, "system", "system_prompt", "width", "height")
    if columns.question:
        kept["query"] = filler.question(parse_template(columns.question), changes)
    else:
        kept |= _own_question(row)
    if columns.answer and "answers" in named:
        kept |= _moved(row, *WEIGHTS)
    try:
        kept |= filler.answer(parse_template(columns.answer)) if columns.answer else _own_answer(row)
    except RowError as error:
        if row.needs_answer or error.cause not in ("no answer", "missing column", "bad index"):
            raise
    if row.has("objects") and PLACEHOLDER.search(str(kept)):
        kept |= _moved(row, "objects")
    row.unused.update(row.left)
    row.left, row.names = kept, set(kept)


def _moved(row: Fields, *names: str) -> dict[str, Any]:
    return {name: row.left.pop(name) for name in names if name in row.left}


def _own_question(row: Fields) -> dict[str, Any]:
    if row.has(*PROMPTS, "input"):
        return _moved(row, *PROMPTS, "input", "history")
    if row.needs_answer:
        raise RowError("no question", f"{row.describe()}. Say which is the question, with --question or data.question.")
    return {"query": Filled()}


def _own_answer(row: Fields) -> dict[str, Any]:
    for dialect in DIALECTS.values():
        if row.has(*dialect.answer_fields) and dialect.recognises(row.left.keys(), row):
            return _moved(row, *dialect.answer_fields, *RESPONSES)
    if row.has(*ANSWERS, *RESPONSES):
        return _moved(row, *ANSWERS, *RESPONSES, *WEIGHTS, *REASONING)
    if row.names.isdisjoint((*ANSWERS, *RESPONSES)):  # nothing stands in for an answer that is only empty
        if not is_empty(caption := row.take(*CAPTIONS)):
            return {"answers" if isinstance(caption, list) else "response": caption}
        if row.has(*TEXTS):
            return {"response": row.take(*TEXTS)}
        if isinstance(row.left.get("label"), str | list):
            return _moved(row, "label")
    raise RowError("no answer", f"{row.describe()}. Fill in its answer, or name it with --answer or data.answer.")


def _refuse_unfilled_columns(row: Fields, columns: Columns) -> None:
    """A template that means a column but does not fill it in would train the same words on every row."""
    texts = [text for text in (columns.question, columns.answer) if text and "{{" not in text]
    plain = [part for text in texts for part in parse_template(text).parts if isinstance(part, str)]
    braced = [inner for part in plain for inner in re.findall(r"\{([^{}]+)\}", part)]
    for written in (*texts, *braced, *(inner.partition(":")[0] for inner in braced)):
        if (name := written.strip().lower()) in row.given:
            remedy = f"Write {{{name}}}, or rename a column whose name has a colon, a comma or a quote."
            raise RowError("bad template", f"`{name}` is a column, but the template would not fill it in. {remedy}")


def with_system(draft: Draft, system: str, changes: Counter[str]) -> Draft:
    branches = draft.payload.own_turns if draft.payload else ()
    if any(turn.role == "system" for turn in branches):
        raise RowError("ambiguous row", "the row compares system prompts, which --system would replace. Leave it out.")
    if draft.kind not in ("chat", "vqa") and not branches:
        changes["samples that are no conversation, and so get no system prompt"] += 1
        return draft
    own = draft.turns[0].parts if draft.turns and draft.turns[0].role == "system" else None
    changes["system prompts replaced"] += own not in (None, (system,))
    slots = [part for part in own or () if isinstance(part, Slot)]
    return replace(draft, turns=(Turn("system", (system, *slots)), *draft.turns[own is not None :]))


class _Filler:
    """Fills one row's templates, the question first."""

    def __init__(self, row: Fields, media: RowMedia, is_marked: bool) -> None:
        self._row, self._media, self._is_marked = row, media, is_marked
        self._options = len(LETTERS)  # or as many as the question shows

    def question(self, template: Template, changes: Counter[str]) -> Filled:
        pieces = self._pieces(template, is_answer=False)
        media = [IMAGE] * len(self._media.images) + [VIDEO] * len(self._media.videos)
        if not media and all(is_empty(self._look_up(field)) for field in template.fields):
            raise RowError("no question", f"{self._row.describe()}, and it has no image or text to ask about. Add one.")
        places = [place for place, piece in enumerate(pieces) if not isinstance(piece, str)]
        has_media_column = not self._row.names.isdisjoint(MEDIA_FIELDS)
        if self._is_marked and len(places) == 1 and (media or has_media_column):  # one marker for any number of media
            pieces[places[0] : places[0] + 1] = media
            changes["rows without media, whose question lost its marker"] += not media
        return Filled(pieces)

    def answer(self, template: Template) -> dict[str, Any]:
        fields = template.fields
        values = [self._look_up(field) for field in fields]
        is_empty_json_list = [] in values and (template.is_json or fields[0].format == "json")
        if fields and all(map(is_empty, values)) and not is_empty_json_list:
            raise RowError("no answer", f"`{fields[0].path}` is empty. Fill it in, or remove the row.")
        if fields and len(template.parts) == 1:
            is_plural = fields[0].columns[-1] == "answers" and not fields[0].format and not isinstance(values[0], str)
            if is_plural or fields[0].format == "any":
                return {"answers": unpack(values[0], fields[0].path)}
        return {"response": Filled(self._pieces(template, is_answer=True))}

    def _pieces(self, template: Template, is_answer: bool) -> list[Piece]:
        pieces: list[Piece] = []
        for part in template.parts:
            text = part if isinstance(part, str) else self._text(part, template.is_json, is_answer)
            if isinstance(part, Field) and self._is_marked:
                # The template places the media, so a cell's markers are text. Its placeholders still count.
                pieces += [run if PLACEHOLDER.fullmatch(run) else LiteralText(run) for run in PLACEHOLDER.split(text)]
            else:
                pieces += split_markers([text], self._media)
        return pieces

    def _text(self, field: Field, in_json: bool, is_answer: bool) -> str:
        value = self._look_up(field)
        is_bare = in_json and not field.is_quoted  # it stands for a whole JSON value
        if field.format == "options":
            value = self._lettered(unpack(value, field.path), field)
        elif field.format == "letter":
            value = LETTERS[_position(value, self._options, field)]
        elif is_bare and isinstance(value, str) and (not value or _JSON_SCALAR.fullmatch(value)):
            return value.lower() or "null"  # a CSV file's cells are all strings
        elif is_bare:
            value = unpack(value, field.path)
        elif field.format == "json":
            value = as_json(unpack(value, field.path))
        elif isinstance(value, list) and all(isinstance(each, str) for each in value):
            if is_answer and len(set(value)) > 1:
                remedy = f"Write {{{field.path}:any}} if each is a right answer, or {{{field.path}:json}} for the list."
                raise RowError("ambiguous row", f"`{field.path}` is {show(value)}. {remedy}")
            value = "\n".join(value[:1] if is_answer else value)
        if not in_json:
            return _spelt(value)
        return as_json(value) if is_bare else as_json(_spelt(value))[1:-1]

    def _lettered(self, options: Any, field: Field) -> str:
        if isinstance(options, list) and len(options) <= len(LETTERS):
            options = dict(zip(LETTERS, options, strict=False))
        if not is_empty(options) and (not isinstance(options, dict) or any(len(key) > 1 for key in options)):
            raise RowError("bad options", f"`{field.path}` is {show(options)}. Give a list of up to 26 options.")
        shown = [f"{letter}. {_spelt(option)}" for letter, option in (options or {}).items() if not is_empty(option)]
        self._options = len(options or ())
        return "\n".join(shown)

    def _look_up(self, field: Field) -> Any:
        column = next((name for name in field.columns if name in self._row.given), field.columns[0])
        value = self._row.column(column)
        for index, key in _STEP.findall(field.path[len(column) :]):
            value, key = unpack(value, column), key or index.strip()
            if index and key in self._row.given and not key.isdigit():  # as in {choices[answer]}
                key = as_id(self._row.column(key)) or ""
            if is_empty(value):
                return None
            value = value[_position(key, len(value), field)] if isinstance(value, list) else _entry(value, key, field)
        return value


def _entry(value: Any, key: str, field: Field) -> Any:
    """By its exact name, or else in any letter case."""
    names = [name for name in value if name.lower() == key.lower()] if isinstance(value, dict) else []
    if not names:
        raise RowError("bad index", f"for {{{field.path}}}, {show(value)} has no {show(key)}. Correct one.")
    return value[key if key in names else names[-1]]


def _position(value: Any, count: int, field: Field) -> int:
    """From an index or a letter."""
    if found := re.fullmatch(r"([0-9]{1,9})(?:\.0)?|\(?([A-Z])\)?", (as_id(value) or "").strip().upper()):
        position = int(found[1]) if found[1] else LETTERS.index(found[2])
        if position < count:
            return position
    raise RowError("bad index", f"for `{field.path}`, {show(value)} is none of {count} places. Count from 0 or A.")


def _spelt(value: Any) -> str:
    if is_empty(value):
        return ""
    return as_json(value) if isinstance(value, list | dict | bytes) else str(value)
