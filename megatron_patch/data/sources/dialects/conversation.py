"""Conversations, in three shapes.

A list of turns: LLaVA, ShareGPT, LLaMA-Factory, ms-swift, Qwen-VL, InternVL, XTuner and OpenAI messages.
A prompt and a response, after any history: ms-swift's `query`, LLaMA-Factory's Alpaca rows, TRL's `prompt`.
A question with one answer, or with several that may be weighted.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron_patch.data.record import Role
from megatron_patch.data.sources.dialects.advice import refuse_prompt_extras
from megatron_patch.data.sources.dialects.content import ContentReader, is_structured, place_objects
from megatron_patch.data.sources.draft import Draft, RowMedia, looks_like_media
from megatron_patch.data.sources.fields import (
    PROMPTS,
    REASONING,
    RESPONSES,
    Fields,
    as_json,
    as_list,
    as_number,
    as_text,
    is_empty,
    show,
)
from megatron_patch.data.sources.literals import TURNS, unpack
from megatron_patch.data.sources.placement import RawTurn, place_media
from megatron_patch.data.sources.row import RowError

TURN_LISTS = ("messages", "conversations", "conversation")
QUESTION_LISTS = ("questions", "qa", "qa_pairs")

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "pretrain": "assistant",
}
_TOOL_ROLES = ("tool", "tool_call", "tool_response", "function", "function_call", "observation", "ipython")
_TURN_MEDIA = ("image", "images", "image_url", "image_path", "video", "videos", "video_url", "video_path")
_TAGGED = re.compile(r"\s*<think>(.*)</think>\s*", re.DOTALL)
ANSWERS = ("answers", "answer", "multiple_choice_answer")
WEIGHTS = ("answer_weights", "weights", "answer_scores", "scores")
# An entry with no other fields is one answer with its bookkeeping, as in VQAv2, OK-VQA and SQuAD.
_ANSWER_FIELD = re.compile(
    "(raw_)?answer|text|weight|score|answer_(id|confidence|start|end|type)|(worker|annotator)_id"
)


def read_conversation(row: Fields, media: RowMedia) -> list[Draft]:
    row.refuse(["history"], "ambiguous row", "Move the earlier turns into the list of turns.")
    entries = _take_entries(row)
    turns = read_turns(entries, row, ContentReader(row, media))
    # Fields such as `question` only repeat a whole conversation. But if it lacks that turn, they would be lost.
    roles = [turn.role for turn in turns if turn.role != "system"]
    question = PROMPTS if roles[:1] == ["assistant"] else ()
    answer = RESPONSES if roles[-1:] == ["user"] else ()
    row.refuse((*question, *answer), "ambiguous row", "Move it into the list of turns, or remove it.")
    draft = chat_draft(row, turns, media)
    if draft.kind == "document" and str(row.inner(entries[0], "turn 1").take("from")).strip().lower() == "gpt":
        raise _no_question()  # LLaVA has no form for documents, so the row has lost its question
    return [draft]


def _no_question() -> RowError:
    return RowError(
        "no question", "the conversation has no user turn with content. Add one, or write a document as `text`."
    )


def _take_entries(row: Fields) -> list[Any]:
    is_questions = not row.has(*TURN_LISTS, "texts") and row.has(*QUESTION_LISTS)
    listed = row.take(*QUESTION_LISTS) if is_questions else row.take(*TURN_LISTS) or row.take("texts")
    if is_questions and isinstance(listed, list) and isinstance(listed[0], str):
        listed = {"question": listed, "answer": row.take("answers", "answer")}
    listed = _as_entries(listed)
    if not isinstance(listed, list) or not listed:
        raise RowError("no turns", f"the conversation is {show(listed)}. Give a list of turns, each with its answer.")
    listed = [unpack(entry, "messages", TURNS) for entry in listed]
    if not all(isinstance(entry, str) for entry in listed):
        return listed
    if len(listed) % 2 and row.needs_answer:
        raise RowError(
            "ambiguous row", f"the turns are {len(listed)} strings, which do not pair up. Give each a `role`."
        )
    return [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(listed)]


def _as_entries(listed: Any) -> Any:
    """Hugging Face datasets store a sequence of objects as an object of equally long lists."""
    columns = list(listed.values()) if isinstance(listed, dict) else []
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(listed, values, strict=True)) for values in zip(*columns, strict=True)]
    return listed


def read_turns(entries: list[Any], row: Fields, content: ContentReader, context: bool = False) -> list[RawTurn]:
    turns = []
    for number, entry in enumerate(entries, 1):
        fields = row.inner(entry, f"turn {number}")
        fields.refuse_unsupported()
        for role, value in _role_and_content(fields, number):
            pieces = content.read(value, f"the content of turn {number}", is_answer=role == "assistant")
            turns.append(RawTurn(role, pieces, context=context and role == "assistant"))
        turns[-1] = _with_reasoning(turns[-1], fields)
        stray = (name for name, value in fields.left.items() if name in _TURN_MEDIA or looks_like_media(value))
        fields.refuse(stray, "media in an unknown field", "Give it as a content part, or in the row.")
        fields.require_usual_loss(trained=turns[-1].role == "assistant" and not context)
        fields.finish("turn.")
    return turns


def _with_reasoning(turn: RawTurn, holder: Fields) -> RawTurn:
    if turn.role != "assistant" or not holder.has(*REASONING):
        return turn
    reasoning = as_text(holder.take(*REASONING), "the reasoning")
    if tagged := _TAGGED.fullmatch(reasoning):
        reasoning = tagged[1].strip("\n")
    if not reasoning.strip():
        return turn
    texts = [piece for piece in turn.pieces if isinstance(piece, str)]
    if turn.reasoning not in (None, reasoning) or any("</think>" in text for text in (reasoning, *texts)):
        raise RowError("ambiguous row", "an answer's reasoning is given twice, or beside a </think>. Give it once.")
    return replace(turn, reasoning=reasoning)


def _role_and_content(turn: Fields, number: int) -> Iterator[tuple[Role, Any]]:
    name = turn.take("role", "from", "speaker")
    if name is None and turn.has("assistant", "gpt", *RESPONSES):  # a whole exchange
        turn.refuse(("choices", "options"), "question in several fields", "Write it into the question's text.")
        if system := turn.take("system"):
            yield "system", system
        if not is_empty(question := turn.take("user", "human", "input", *PROMPTS)):
            yield "user", question
        yield "assistant", turn.take("assistant", "gpt", *RESPONSES)
        return
    role = str(name).strip().lower()
    if role in _TOOL_ROLES:
        raise RowError("tool use", f"turn {number} has the role {name}. Write it as a user or assistant turn.")
    if role not in _ROLES:
        raise RowError("unknown role", f"turn {number} has the role {show(name)}. Use system, user or assistant.")
    yield _ROLES[role], turn.take("content", "value", "text")


def take_system(row: Fields, media: RowMedia) -> list[RawTurn]:
    system = row.take("system", "system_prompt")
    return [] if is_empty(system) else [RawTurn("system", ContentReader(row, media).read(system, "`system`"))]


def has_content(turn: RawTurn) -> bool:
    return any(not isinstance(piece, str) or piece.strip() for piece in turn.pieces)


def chat_draft(row: Fields, turns: list[RawTurn], media: RowMedia) -> Draft:
    """What all conversations share: the row's system prompt, and the need for a question and an answer."""
    if str(row.left.get("label")).strip().lower() in ("true", "false"):
        row.refuse(["label"], "preference data", "Keep the rows that are labelled true, without the field.")
    system = take_system(row, media)
    if system and turns[0].role == "system" and turns[0] != system[0]:
        raise RowError("ambiguous row", "`system` and the system turn differ. Keep one.")
    if turns[0].role != "system":
        turns = system + turns
    if row.needs_answer and not any(
        turn.role == "assistant" and not turn.context and has_content(turn) for turn in turns
    ):
        raise RowError("no answer", "no assistant turn has any content, so there is nothing to train on. Add one.")
    if len(turns) == 1 and turns[0].role == "assistant":  # how ms-swift and XTuner write pre-training text
        if turns[0].reasoning:
            raise _no_question()
        return place_objects("document", turns, media, row)
    if not any(turn.role == "user" and (has_content(turn) or media.images or media.videos) for turn in turns):
        raise _no_question()
    return place_objects("chat", [*turns[:-1], _with_reasoning(turns[-1], row)], media, row)


def read_instruction(row: Fields, media: RowMedia) -> list[Draft]:
    refuse_prompt_extras(row)
    content = ContentReader(row, media)
    turns = []
    for pair in as_list(row.take("history")):
        if isinstance(pair, dict):
            turns += read_turns([pair], row, content)
        elif isinstance(pair, list) and len(pair) == 2:
            turns += _turns("user", pair[0], row, content) + _turns("assistant", pair[1], row, content)
        else:
            raise RowError("bad history", f"`history` holds {show(pair)}. Give a list of [query, response] pairs.")
    prompt, extra = row.take(*PROMPTS), row.take("input")
    if _is_turns(listed := unpack(prompt, "prompt", TURNS)):
        prompt = listed
    if not is_empty(extra):  # joined as LLaMA-Factory joins them
        prompt = extra if is_empty(prompt) else f"{as_text(prompt, 'the prompt')}\n{as_text(extra, '`input`')}"
    turns += _turns("user", prompt, row, content)
    if row.needs_answer or row.has(*RESPONSES):
        response = row.take_first(*RESPONSES)
        response = unpack(response, "completion", TURNS) if _is_turns(prompt) else response
        turns += _turns("assistant", response, row, content)
    return [chat_draft(row, turns, media)]


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _turns(role: Role, value: Any, row: Fields, content: ContentReader) -> list[RawTurn]:
    if _is_turns(value):
        return read_turns(value, row, content, context=role == "user")  # TRL trains only the completion
    return [RawTurn(role, content.read(value, "the prompt" if role == "user" else "the response", role != "user"))]


def read_vqa(row: Fields, media: RowMedia) -> list[Draft]:
    # Energon's VQASample calls its question `context`.
    asked = row.take(*PROMPTS) if row.has(*PROMPTS) else row.take("context")
    refuse_prompt_extras(row)
    row.refuse(("history", "input"), "question in several fields", "Write the row as a conversation.")
    question = RawTurn("user", ContentReader(row, media).read(asked, "the question"))
    if not has_content(question) and not (media.images or media.videos):
        raise RowError("no question", "the question is empty. Fill it in, or remove the row.")
    answers, weights = _answers(row)
    draft = place_media("vqa", [*take_system(row, media), question], media)
    return [replace(draft, answers=answers, answer_weights=weights)]


def _answers(row: Fields) -> tuple[tuple[str, ...], tuple[float, ...]]:
    plural = row.has("answers")
    given = row.take_first(*ANSWERS) if row.names & set(ANSWERS) else row.take("label")
    if is_empty(given) and not row.needs_answer:
        return (), ()
    if not plural and len(as_list(given)) in (2, 4) and all(isinstance(n, int | float) for n in given):
        raise RowError(
            "ambiguous row",
            f"`answer` is {show(given)}, which may be a point, a box or several answers. "
            "Write a point or a box as a string, or name the field `answers`.",
        )
    weights = as_list(row.take(*WEIGHTS))
    if isinstance(row.left.get("weight"), list) and not weights:
        weights = row.take("weight")
    if plural and isinstance(given, dict) and all(isinstance(n, int | float) for n in given.values()):
        given = [{"answer": answer, "weight": weight} for answer, weight in given.items()]
    listed = as_list(_as_entries(given) if plural else given)
    if not all(_is_one_answer(entry, plural) for entry in listed) and is_structured(given, row):
        listed = [as_json(given)]
    entries = [_entry(entry, row) for entry in listed]
    if own_weights := [weight for _, weight in entries if not is_empty(weight)]:
        if weights:
            raise RowError("ambiguous row", "the answers are weighted twice. Keep one set of weights.")
        weights = own_weights
    answers = tuple(as_text(answer, "an answer") for answer, _ in entries)
    if not answers or not all(answer.strip() for answer in answers):
        raise RowError("no answer", "an answer is missing or empty. Fill it in, or remove it.")
    numbers = tuple(as_number(weight, "an answer's weight") for weight in weights)
    if numbers and (len(numbers) != len(answers) or not any(numbers)):
        raise RowError(
            "bad answer weights",
            f"there are {len(answers)} answer(s) and {len(numbers)} weight(s). Give one for each, not all zero.",
        )
    return answers, numbers


def _is_one_answer(entry: Any, is_vote: bool) -> bool:
    if not isinstance(entry, dict):
        return not isinstance(entry, list)
    names = {name.strip().lower() for name, value in entry.items() if not is_empty(value)}
    names -= {"id", "confidence"} if is_vote else set()
    return all(map(_ANSWER_FIELD.fullmatch, names)) and (not names or not names.isdisjoint(("answer", "text")))


def _entry(entry: Any, row: Fields) -> tuple[Any, Any]:
    if not isinstance(entry, dict):
        return entry, None
    fields = row.inner(entry, "an answer")
    answer, weight = fields.take("answer", "text"), fields.take("weight", "score")
    fields.take("answer_id")
    fields.finish("answers.")
    return answer, weight
