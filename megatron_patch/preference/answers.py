"""Finds a row's two answers: as texts, as messages, or as conversations that begin with their prompt."""

import re
from collections.abc import Sequence
from typing import Any

from megatron_patch.data.prefixes import shared_length
from megatron_patch.data.sources.dialects.conversation import TURN_LISTS
from megatron_patch.data.sources.dialects.tools import CALLS, TOOLS
from megatron_patch.data.sources.dialects.turns import ROLES
from megatron_patch.data.sources.fields import (
    CONTENT_FIELDS,
    NOTHING,
    PROMPTS,
    RESPONSES,
    ROLE_FIELDS,
    Fields,
    as_entries,
    as_list,
    as_text,
)
from megatron_patch.data.sources.literals import unpack
from megatron_patch.data.sources.row import RowError

CHOSEN = ("chosen", "chosen_response", "preferred_output")
REJECTED = ("rejected", "rejected_response", "non_preferred_output")
OTHER_INPUTS = ("rejected_messages", "rejected_images", "rejected_videos", "rejected_tools")
_SAID = (*CONTENT_FIELDS, *CALLS)
#: A cell that holds messages. Any other JSON is an answer's text.
_MESSAGES = re.compile(rf"""[\s\[]*\{{.*?['"](role|from)['"]\s*:\s*['"]({"|".join(ROLES)})['"]""", re.DOTALL | re.I)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
_NO_QUESTION = re.compile(r"(.*_)?(u?u?id|idx|index|split|source|dataset|model|score|rating|width|height)")


def gives(row: Fields, name: str) -> bool:
    return row.has(name) and row.left[name] not in NOTHING


def take_answers(row: Fields) -> Sequence[Any]:
    """Each is messages, or one's content. It is None where it is the end of its side's conversation."""
    if row.left.get("rejected_response") == "null":
        del row.left["rejected_response"]
    has_chosen, has_rejected = row.has(*CHOSEN), row.has(*REJECTED)
    if gives(row, "rejected_messages") and (has_chosen or has_rejected):
        raise RowError("ambiguous row", "`rejected_messages` stands beside a chosen or rejected answer. Keep one form.")
    if not has_chosen and not row.has("rejected", "non_preferred_output"):
        return None, as_messages(row.take(*REJECTED)) if has_rejected else None
    if not has_chosen or not (has_rejected or any(gives(row, name) for name in OTHER_INPUTS)):
        missing = "rejected" if has_chosen else "chosen"
        raise RowError("no answer", f"the {missing} answer is missing or empty. Fill it in, or remove the row.")
    chosen = as_messages(row.take(*CHOSEN))
    rejected = as_messages(row.take(*REJECTED)) if has_rejected else chosen
    if begins_with_prompt(chosen) and begins_with_prompt(rejected):
        earlier = _earlier_messages(row, chosen, rejected)
        return earlier + chosen, earlier + rejected
    if row.names.isdisjoint((*TURN_LISTS, *PROMPTS, "input")):
        return _with_implicit_prompt(row, chosen, rejected)
    if _is_open_transcript(row.left.get("prompt")) and isinstance(chosen, str) and isinstance(rejected, str):
        prompt = row.take("prompt")
        return _transcript(prompt + chosen), _transcript(prompt + rejected)
    return chosen, rejected


def _earlier_messages(row: Fields, *conversations: list[Any]) -> list[Any]:
    """Of those beside two whole conversations. Mostly they repeat the prompt, perhaps with some answer."""
    name = next((name for name in ("prompt", *TURN_LISTS) if are_messages(as_messages(row.left.get(name)))), None)
    if name is None:
        return []
    beside = as_messages(row.left[name])
    prompt = beside[:-1] if len(beside) > 1 and _speaker(beside[-1]) == "assistant" else beside
    if any(each[: len(prompt)] == prompt for each in conversations):
        return []
    if (
        name == "prompt"
        and _speaker(beside[-1]) != "user"
        and all(_speaker(each[0]) == "user" for each in conversations)
    ):
        return as_messages(row.take(name))  # as TRL joins them
    raise RowError("ambiguous row", f"the answers begin with a prompt, and `{name}` has another. Keep one.")


def as_messages(answer: Any) -> Any:
    """A list of them, if the answer is one or several messages. Otherwise it is their content."""
    entries = as_list(as_entries(unpack(answer, "an answer", _MESSAGES)))
    entries = [unpack(entry, "an answer", _MESSAGES) for entry in entries]
    return entries if are_messages(entries) else answer


def are_messages(answer: Any) -> bool:
    return isinstance(answer, list) and bool(answer) and _role(answer[0]) is not None


def begins_with_prompt(answer: Any) -> bool:
    return are_messages(answer) and _speaker(answer[0]) in ("system", "user")


def wrapped_field(answer: Any) -> str | None:
    """One by which an object seems to hold an answer, and not to be one."""
    names = (name for entry in as_list(answer) if isinstance(entry, dict) for name in entry)
    return next((name for name in names if name.lower() in (*_SAID, *TURN_LISTS, *RESPONSES)), None)


def _role(message: Any) -> str | None:
    """As it is written. None for an object that is no message."""
    fields = Fields(message, "a turn") if isinstance(message, dict) else None
    if not fields or fields.names.isdisjoint(_SAID):
        return None
    name = fields.take_first(*ROLE_FIELDS)
    return None if name is None else str(name).strip().lower()


def _speaker(message: Any) -> str | None:
    return ROLES.get(str(_role(message)))


def _with_implicit_prompt(row: Fields, *answers: Any) -> list[Any]:
    """Two texts that begin with their prompt, as conversations. TRL may part them within a word, but a turn may not."""
    if any(map(are_messages, answers)):
        raise RowError("no question", "the answers have no prompt. Give one as `prompt`, or begin both with it.")
    texts = [as_text(answer, "an answer") for answer in answers]
    if all(_SPEAKER.match(text) for text in texts):
        return list(map(_transcript, texts))
    others = (name for name, value in row.left.items() if isinstance(value, str) and not _NO_QUESTION.fullmatch(name))
    if name := next((name for name in others if name != "system" and name not in TOOLS), None):
        remedy = f"If `{name}` is the question, add --question '{{{name}}}' (for `train`, data.question), or remove it."
        raise RowError("no question", f"the pair has no `prompt`. {remedy}")
    common = texts[0][: shared_length(*texts)]
    end = max(common.rfind(" "), common.rfind("\n"), 0)
    return [[{"role": "user", "content": text[:end]}, {"role": "assistant", "content": text[end:]}] for text in texts]


def _is_open_transcript(prompt: Any) -> bool:
    return isinstance(prompt, str) and bool(_SPEAKER.match(prompt)) and prompt.rstrip(" ").endswith("\n\nAssistant:")


def _transcript(text: str) -> list[Any]:
    runs = _SPEAKER.split(text)
    return [{"role": role, "content": said} for role, said in zip(runs[1::2], runs[2::2], strict=True)]
