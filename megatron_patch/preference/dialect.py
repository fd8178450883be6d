"""Rows with a chosen and a rejected answer. Each side is read as a conversation, and the two are laid together.

TRL, RLAIF-V, MMPR, LLaMA-Factory: a prompt or a list of turns, then `chosen` and `rejected`. TRL may leave the prompt
in both. OpenAI: `input`, `preferred_output` and `non_preferred_output`.
ms-swift: a whole conversation, and `rejected_*` fields with what the other one has instead.
"""

import re
from collections.abc import Sequence, Set
from copy import copy
from typing import Any

from megatron_patch.data.sources.dialects.content import ContentReader
from megatron_patch.data.sources.dialects.conversation import TURN_LISTS, chat_draft, take_entries, take_prompt
from megatron_patch.data.sources.dialects.tools import CALLS, TOOLS
from megatron_patch.data.sources.dialects.turns import ROLES, as_context, read_turns
from megatron_patch.data.sources.draft import Draft, RowMedia, take_media
from megatron_patch.data.sources.fields import (
    NOTHING,
    PROMPTS,
    REASONING,
    RESPONSES,
    Fields,
    as_entries,
    as_list,
    as_number,
    as_text,
    is_empty,
)
from megatron_patch.data.sources.literals import unpack
from megatron_patch.data.sources.placement import IMAGE, VIDEO, Piece, RawTurn
from megatron_patch.data.sources.row import RowError
from megatron_patch.preference.pairing import common_length, laid_together, scored_where_they_part
from megatron_patch.registry import Dialect

_CHOSEN = ("chosen", "chosen_response", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "non_preferred_output")
_OTHER_INPUTS = ("rejected_messages", "rejected_images", "rejected_videos", "rejected_tools")
_FIELDS = (*_CHOSEN, *_REJECTED, *_OTHER_INPUTS)
#: A cell that holds messages. Any other JSON is an answer's text.
_MESSAGES = re.compile(rf"""[\s\[]*\{{.*?['"](role|from)['"]\s*:\s*['"]({"|".join(ROLES)})['"]""", re.DOTALL | re.I)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
_NO_QUESTION = re.compile(r"(.*_)?(u?u?id|idx|index|split|source|dataset|model|score|rating|width|height)")


def _is_pair(names: Set[str], row: Fields) -> bool:
    if names.isdisjoint(_FIELDS):
        return False
    has_answers = any(row.left.get(name, "null") != "null" for name in (*_CHOSEN, *_REJECTED))
    return has_answers or any(_gives(row, name) for name in _OTHER_INPUTS)


def _gives(row: Fields, name: str) -> bool:
    return row.has(name) and row.left[name] not in NOTHING


def read_pair(row: Fields, media: RowMedia) -> list[Draft]:
    row.refuse(REASONING, "separate reasoning", "Give it in the turn of the answer that it belongs to.")
    row.refuse(["rejected_audios"], "audio", "Remove the field to train without the sound.")
    _lift_input(row)
    margin = as_number(row.take("margin") or 0, "`margin`") or None
    chosen, rejected = _take_answers(row)
    if row.has(*TURN_LISTS) or _is_whole(chosen):
        row.refuse(["history"], "ambiguous row", "Move the earlier turns into the list of turns.")
    other, other_media = _rejected_side(row, media)
    if _is_whole(chosen) and _is_whole(rejected):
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


def _take_answers(row: Fields) -> Sequence[Any]:
    """Each is messages, or one's content. It is None where it is the end of its side's conversation."""
    row.left = {name: value for name, value in row.left.items() if name != "rejected_response" or value != "null"}
    has_chosen, has_rejected = row.has(*_CHOSEN), row.has(*_REJECTED)
    if _gives(row, "rejected_messages") and (has_chosen or has_rejected):
        raise RowError("ambiguous row", "`rejected_messages` stands beside a chosen or rejected answer. Keep one form.")
    if not has_chosen and not row.has("rejected", "non_preferred_output"):
        return None, _as_messages(row.take(*_REJECTED)) if has_rejected else None
    if not has_chosen or not (has_rejected or any(_gives(row, name) for name in _OTHER_INPUTS)):
        missing = "rejected" if has_chosen else "chosen"
        raise RowError("no answer", f"the {missing} answer is missing or empty. Fill it in, or remove the row.")
    chosen = _as_messages(row.take(*_CHOSEN))
    rejected = _as_messages(row.take(*_REJECTED)) if has_rejected else chosen
    if _is_whole(chosen) and _is_whole(rejected):  # a prompt beside them mostly repeats their start
        beside = (_as_messages(row.left.get(name)) for name in ("prompt", *TURN_LISTS))
        prompt = next(filter(_are_messages, beside), list[Any]())
        earlier = [] if chosen[: len(prompt)] == prompt else prompt
        return earlier + chosen, earlier + rejected
    if row.names.isdisjoint((*TURN_LISTS, *PROMPTS, "input")):
        return _with_implicit_prompt(row, chosen, rejected)
    return chosen, rejected


def _lift_input(row: Fields) -> None:
    """OpenAI's `input` holds the messages and the tools."""
    if row.has("preferred_output") and isinstance(given := unpack(row.left.get("input"), "input"), dict):
        del row.left["input"]
        inner = row.inner(given, "`input`")
        row.refuse(inner.left, "ambiguous row", "It is also in `input`. Keep one.")
        row.left, row.names = row.left | inner.left, row.names | inner.names


def _as_messages(answer: Any) -> Any:
    """A list of them, if the answer is one or several messages. Otherwise it is their content."""
    entries = as_list(as_entries(unpack(answer, "an answer", _MESSAGES)))
    entries = [unpack(entry, "an answer", _MESSAGES) for entry in entries]
    return entries if _are_messages(entries) else answer


def _are_messages(answer: Any) -> bool:
    return isinstance(answer, list) and bool(answer) and _role(answer[0]) is not None


def _role(message: Any) -> str | None:
    """As it is written. None for an object that is no message."""
    fields = Fields(message, "a turn") if isinstance(message, dict) else None
    if not fields or fields.names.isdisjoint(("content", "value", "text", *CALLS)):
        return None
    name = fields.take_first("role", "from", "speaker")
    return None if name is None else str(name).strip().lower()


def _is_whole(answer: Any) -> bool:
    return _are_messages(answer) and ROLES.get(str(_role(answer[0]))) in ("system", "user")


def _with_implicit_prompt(row: Fields, *answers: Any) -> list[Any]:
    """Two texts that begin with their prompt, as conversations. TRL may part them within a word, but a turn may not."""
    if any(map(_are_messages, answers)):
        raise RowError("no question", "the answers have no prompt. Give one as `prompt`, or begin both with it.")
    texts = [as_text(answer, "an answer") for answer in answers]
    if all(_SPEAKER.match(text) for text in texts):
        runs = (_SPEAKER.split(text) for text in texts)
        return [[{"role": r, "content": said} for r, said in zip(run[1::2], run[2::2], strict=True)] for run in runs]
    others = (name for name, value in row.left.items() if isinstance(value, str) and not _NO_QUESTION.fullmatch(name))
    if name := next((name for name in others if name != "system" and name not in TOOLS), None):
        remedy = f"If `{name}` is the question, add --question '{{{name}}}' (for `train`, data.question), or remove it."
        raise RowError("no question", f"the pair has no `prompt`. {remedy}")
    common = texts[0][: common_length(*texts)]
    end = max(common.rfind(" "), common.rfind("\n"), 0)
    return [[{"role": "user", "content": text[:end]}, {"role": "assistant", "content": text[end:]}] for text in texts]


def _rejected_side(row: Fields, media: RowMedia) -> tuple[Fields, RowMedia]:
    """A copy of the row, with what its `rejected_*` fields put in the place of the others."""
    is_whole = _gives(row, "rejected_messages")
    in_chosen = {"images": media.images, "videos": media.videos, "tools": any(_gives(row, name) for name in TOOLS)}
    own: dict[str, Any] = {}
    for name, is_in_chosen in in_chosen.items():
        given = unpack(row.given.get(field := f"rejected_{name}"), field)
        if is_whole and is_in_chosen and is_empty(given) and given != []:
            raise RowError("bad pair", f"`rejected_messages` needs its own `{field}`. Give them, or [] for none.")
        if is_whole or _gives(row, field):
            own[name] = given if _gives(row, field) else None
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
        own = _answer(_as_messages(row.take_first(*RESPONSES)), row, content) if chosen is None else []
    if prompt and prompt[-1].role == "assistant":
        raise RowError("ambiguous row", "the prompt ends with an answer. Move it into both answers, or remove it.")
    return as_context(prompt) + (own if answer is None else _answer(answer, row, content))


def _answer(answer: Any, row: Fields, content: ContentReader) -> list[RawTurn]:
    if _is_whole(answer):
        raise RowError("ambiguous row", "only one answer begins with the prompt. Begin it with the assistant's turn.")
    if _are_messages(answer):
        return read_turns(answer, row, content)
    return [RawTurn("assistant", content.read(answer, "an answer", is_answer=True))]


def _without_those_of_results(media: RowMedia, chosen: list[RawTurn], rejected: list[RawTurn]) -> RowMedia:
    """The row's last media may be in results that only the chosen side has."""

    def kept[Ref](slot: Piece, listed: tuple[Ref, ...]) -> tuple[Ref, ...]:
        own, other = (sum(t.pieces.count(slot) for t in side if t.role != "assistant") for side in (chosen, rejected))
        in_results = sum(turn.pieces.count(slot) for turn in chosen if turn.role == "tool")
        return listed[:other] if own == len(listed) and own - in_results <= other else listed

    return RowMedia(kept(IMAGE, media.images), kept(VIDEO, media.videos))


PAIRS = Dialect(_is_pair, read_pair, "`chosen` and `rejected`", answer_fields=(*_FIELDS, "margin"))
