"""Rows with a chosen and a rejected answer. Each side is read as a conversation, and the two are laid together.

TRL, RLAIF-V, MMPR, LLaMA-Factory: a prompt or a list of turns, then `chosen` and `rejected`. TRL may leave the prompt
in both. OpenAI: `input`, `preferred_output` and `non_preferred_output`.
ms-swift: a whole conversation, and `rejected_*` fields with what the other one has instead.
"""

import re
from collections.abc import Set
from copy import copy
from typing import Any

from megatron_patch.data.sources.dialects.content import ContentReader, is_structured
from megatron_patch.data.sources.dialects.conversation import TURN_LISTS, chat_draft, take_entries, take_prompt
from megatron_patch.data.sources.dialects.tools import CALLS, TOOLS
from megatron_patch.data.sources.dialects.turns import as_context, read_turns
from megatron_patch.data.sources.draft import MEDIA_FIELDS, Draft, RowMedia, take_media
from megatron_patch.data.sources.fields import PROMPTS, REASONING, RESPONSES, Fields, as_number, is_empty
from megatron_patch.data.sources.literals import unpack
from megatron_patch.data.sources.placement import IMAGE, VIDEO, Piece, RawTurn
from megatron_patch.data.sources.row import RowError
from megatron_patch.preference.answers import (
    CHOSEN,
    OTHER_INPUTS,
    REJECTED,
    are_messages,
    as_messages,
    begins_with_prompt,
    gives,
    take_answers,
    wrapped_field,
)
from megatron_patch.preference.pairing import laid_together, scored_where_they_part
from megatron_patch.registry import Dialect

_STRING = r'"(?:[^"\\]|\\.)*+"'
#: RLHF-V's `text`, which holds the rest of its row.
_PACKED_PAIR = re.compile(rf'\{{"question": ?{_STRING}, ?"chosen": ?{_STRING}, ?"rejected": ?{_STRING}\}}\s*$')
_SINGULARS = ("rejected_image", "rejected_video")
_FIELDS = (*CHOSEN, *REJECTED, *OTHER_INPUTS, *_SINGULARS)
#: What reaches the model, if it is given for the whole row or in a turn.
_INPUTS = (*MEDIA_FIELDS, *TURN_LISTS, *PROMPTS, *REASONING, *TOOLS, *CALLS, "system", "system_prompt", "objects")


def _is_pair(names: Set[str], row: Fields) -> bool:
    if names.isdisjoint(_FIELDS):
        return _is_packed(row)
    has_answers = any(row.left.get(name, "null") != "null" for name in (*CHOSEN, *REJECTED))
    return has_answers or any(gives(row, name) for name in (*OTHER_INPUTS, *_SINGULARS))


def _is_packed(row: Fields) -> bool:
    return isinstance(text := row.left.get("text"), str) and bool(_PACKED_PAIR.match(text))


def _with_usual_fields(row: Fields) -> None:
    """OpenAI's `input` holds the messages and the tools, and RLHF-V's `text` the question and the answers."""
    if row.has("preferred_output") and isinstance(given := unpack(row.left.get("input"), "input"), dict):
        _replace(row, "input", given)
    if _is_packed(row):
        _replace(row, "text", unpack(row.left["text"], "text"))
    for name in filter(row.has, _SINGULARS):
        _replace(row, name, {f"{name}s": row.left[name]})


def _replace(row: Fields, name: str, fields: dict[str, Any]) -> None:
    del row.left[name]
    inner = row.inner(fields, f"`{name}`")
    row.refuse(inner.left, "ambiguous row", f"It is also given by `{name}`. Keep one.")
    row.left, row.names, row.given = row.left | inner.left, row.names | inner.names, row.given | inner.given


def _refuse_inputs_of_one_side(row: Fields) -> None:
    names = (f"{side}_{name}" for side in ("chosen", "rejected") for name in _INPUTS)
    remedy = "Write each side as a whole conversation, in `messages` and `rejected_messages`."
    row.refuse((name for name in names if name not in OTHER_INPUTS and gives(row, name)), "bad pair", remedy)


def read_pair(row: Fields, media: RowMedia) -> list[Draft]:
    row.refuse(REASONING, "separate reasoning", "Give it in the turn of the answer that it belongs to.")
    row.refuse(["rejected_audios"], "audio", "Remove the field to train without the sound.")
    _with_usual_fields(row)
    _refuse_inputs_of_one_side(row)
    margin = as_number(row.take("margin") or 0, "`margin`") or None
    chosen, rejected = take_answers(row)
    if row.has(*TURN_LISTS) or begins_with_prompt(chosen):
        row.refuse(["history"], "ambiguous row", "Move the earlier turns into the list of turns.")
    other, other_media = _rejected_side(row, media)
    if begins_with_prompt(chosen) and begins_with_prompt(rejected):
        first = read_turns(chosen, row, ContentReader(row, media))
        second = read_turns(rejected, other, ContentReader(other, other_media))
        sides = scored_where_they_part(
            _side("chosen", row, first, media), _side("rejected", other, second, other_media)
        )
    else:
        first, second = _turns(row, media, chosen, chosen), _turns(other, other_media, chosen, rejected)
        if other_media == media:
            other_media = _without_those_of_results(media, first, second)
        sides = _side("chosen", row, first, media), _side("rejected", other, second, other_media)
    return [laid_together(*sides, margin)]


def _side(name: str, row: Fields, turns: list[RawTurn], media: RowMedia) -> Draft:
    row.needs_answer = True
    try:
        draft = chat_draft(row, turns, media)
    except RowError as error:
        raise RowError(error.cause, f"on the {name} side, {error.detail}") from None
    if draft.kind != "chat":
        raise RowError("no question", f"the {name} answer has no prompt. Add a user turn before it.")
    return draft


def _rejected_side(row: Fields, media: RowMedia) -> tuple[Fields, RowMedia]:
    """A copy of the row, with what its `rejected_*` fields put in the place of the others."""
    is_whole = gives(row, "rejected_messages")
    in_chosen = {"images": media.images, "videos": media.videos, "tools": any(gives(row, name) for name in TOOLS)}
    own: dict[str, Any] = {}
    for name, is_in_chosen in in_chosen.items():
        given = unpack(row.given.get(field := f"rejected_{name}"), field)
        if is_whole and is_in_chosen and is_empty(given) and given != []:
            raise RowError("bad pair", f"`rejected_messages` needs its own `{field}`. Give them, or [] for none.")
        if is_whole or gives(row, field):
            own[name] = given if gives(row, field) else None
        row.take(field)
    messages, other = row.take("rejected_messages"), copy(row)
    replaced = (*TURN_LISTS, *PROMPTS, *RESPONSES, "history") * is_whole + TOOLS * ("tools" in own)
    other.left = {name: value for name, value in row.left.items() if name not in replaced}
    other.left |= row.inner({"messages": messages if is_whole else None, "tools": own.get("tools")}, "the row").left
    shown = {"images": own.get("images"), "videos": own.get("videos")}
    listed = take_media(row.inner(shown | {name: row.given.get(name) for name in ("fps", "sample_fps")}, "the row"))
    if listed.videos and any(video.clip for video in media.videos):
        raise RowError("video segment", "`clip` is for one video, and there are `rejected_videos`. Cut the files.")
    return other, listed if is_whole else RowMedia(listed.images or media.images, listed.videos or media.videos)


def _turns(row: Fields, media: RowMedia, chosen: Any, answer: Any) -> list[RawTurn]:
    """The prompt as context, and then the answer. A row without `chosen` has that after its last question."""
    content = ContentReader(row, media)
    if row.has(*TURN_LISTS):
        turns = read_turns(take_entries(row), row, content)
        asked = max((number for number, turn in enumerate(turns, 1) if turn.role == "user"), default=0)
        prompt, own = (turns[:asked], turns[asked:]) if chosen is None else (turns, [])
    else:
        prompt = take_prompt(row, content)
        own = _answer(as_messages(row.take_first(*RESPONSES)), row, content) if chosen is None else []
    if prompt and prompt[-1].role == "assistant":
        raise RowError("ambiguous row", "the prompt ends with an answer. Move it into both answers, or remove it.")
    return as_context(prompt) + (own if answer is None else _answer(answer, row, content))


def _answer(answer: Any, row: Fields, content: ContentReader) -> list[RawTurn]:
    if begins_with_prompt(answer):
        raise RowError("ambiguous row", "only one answer begins with the prompt. Begin it with the assistant's turn.")
    if are_messages(answer):
        return read_turns(answer, row, content)
    if is_structured(answer, row) and (name := wrapped_field(answer)):
        remedy = "Give a text, or messages that each have a `role`. Write data as a JSON string."
        raise RowError("ambiguous row", f"an answer is an object with `{name}`, and no message. {remedy}")
    return [RawTurn("assistant", content.read(answer, "an answer", is_answer=True))]


def _without_those_of_results(media: RowMedia, chosen: list[RawTurn], rejected: list[RawTurn]) -> RowMedia:
    """The row's last media may be in results that only the chosen side has."""

    def kept[Ref](slot: Piece, listed: tuple[Ref, ...]) -> tuple[Ref, ...]:
        own, other = (sum(t.pieces.count(slot) for t in side if t.role != "assistant") for side in (chosen, rejected))
        in_results = sum(turn.pieces.count(slot) for turn in chosen if turn.role == "tool")
        return listed[:other] if own == len(listed) and own - in_results <= other else listed

    return RowMedia(kept(IMAGE, media.images), kept(VIDEO, media.videos))


PAIRS = Dialect(_is_pair, read_pair, "`chosen` and `rejected`", answer_fields=(*_FIELDS, *TOOLS, "margin"))
