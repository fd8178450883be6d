"""Conversations, in three shapes.

A list of turns: LLaVA, ShareGPT, LLaMA-Factory, ms-swift, Qwen-VL, InternVL, XTuner and OpenAI messages.
A prompt and a response, after any history: ms-swift's `query`, LLaMA-Factory's Alpaca rows, TRL's `prompt`.
A question with one answer, or with several that may be weighted.
"""

import re
from dataclasses import replace
from typing import Any

from megatron_patch.data.record import Role, Turn
from megatron_patch.data.sources.dialects.advice import GRPO, refuse_prompt_extras
from megatron_patch.data.sources.dialects.content import ContentReader, is_structured, place_objects
from megatron_patch.data.sources.dialects.tools import in_order_of_calls, refuse_written_tools, take_tools
from megatron_patch.data.sources.dialects.turns import read_turns, with_reasoning
from megatron_patch.data.sources.dialects.weights import has_content, join_answers, trains
from megatron_patch.data.sources.draft import Draft, RowMedia
from megatron_patch.data.sources.fields import (
    FLAGS,
    KTO,
    PROMPTS,
    RESPONSES,
    Fields,
    as_entries,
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

ANSWERS = ("answers", "answer", "multiple_choice_answer")
WEIGHTS = ("answer_weights", "weights", "answer_scores", "scores")
# An entry with no other fields is one answer with its bookkeeping, as in VQAv2, OK-VQA and SQuAD.
_ANSWER_FIELD = re.compile(
    "(raw_)?answer|text|weight|score|answer_(id|confidence|start|end|type)|(worker|annotator)_id"
)


def read_conversation(row: Fields, media: RowMedia) -> list[Draft]:
    row.refuse(["history"], "ambiguous row", "Move the earlier turns into the list of turns.")
    entries = take_entries(row)
    turns = read_turns(entries, row, ContentReader(row, media))
    # Fields such as `question` only repeat a whole conversation. But if it lacks that turn, they would be lost.
    roles = [turn.role for turn in turns if turn.role != "system"]
    question = PROMPTS if roles[:1] == ["assistant"] else ()
    answer = RESPONSES if roles[-1:] in (["user"], ["tool"]) else ()
    row.refuse((*question, *answer), "ambiguous row", "Move it into the list of turns, or remove it.")
    draft = chat_draft(row, turns, media)
    if draft.kind == "document" and str(row.inner(entries[0], "turn 1").take("from")).strip().lower() == "gpt":
        raise _no_question()  # LLaVA has no form for documents, so the row has lost its question
    return [draft]


def _no_question() -> RowError:
    return RowError(
        "no question", "the conversation has no user turn with content. Add one, or write a document as `text`."
    )


def take_entries(row: Fields) -> list[Any]:
    is_questions = not row.has(*TURN_LISTS, "texts") and row.has(*QUESTION_LISTS)
    listed = row.take(*QUESTION_LISTS) if is_questions else row.take(*TURN_LISTS) or row.take("texts")
    if is_questions and isinstance(listed, list) and isinstance(listed[0], str):
        listed = {"question": listed, "answer": row.take("answers", "answer")}
    listed = as_entries(listed)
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


def take_system(row: Fields, media: RowMedia) -> list[RawTurn]:
    system = row.take("system", "system_prompt")
    return [] if is_empty(system) else [RawTurn("system", ContentReader(row, media).read(system, "`system`"))]


def chat_draft(row: Fields, turns: list[RawTurn], media: RowMedia) -> Draft:
    """What all conversations share: the row's system prompt and tools, and the need for a question and an answer."""
    flags = FLAGS if "completion" in row.names else ("true", "false")  # elsewhere a number is a class's index
    if str(row.left.get("label")).strip().lower() in flags:
        row.refuse(["label"], *KTO)
    system, tools = take_system(row, media), take_tools(row)
    if system and turns[0].role == "system" and turns[0] != system[0]:
        raise RowError("ambiguous row", "`system` and the system turn differ. Keep one.")
    turns = join_answers(turns if turns[0].role == "system" else system + turns)
    if tools:
        refuse_written_tools(turns[0])
    if row.needs_answer and not any(map(trains, turns)):
        raise _nothing_to_train(turns)
    if len(turns) == 1 and turns[0].role == "assistant":  # how ms-swift and XTuner write pre-training text
        draft = place_objects("document", turns, media, row)
        if tools or draft.turns[0] != Turn("assistant", draft.turns[0].parts) or draft.turns[0].is_weighted:
            raise _no_question()
        return draft
    if not any(turn.role == "user" and (has_content(turn) or media.images or media.videos) for turn in turns):
        raise _no_question()
    draft = place_objects("chat", [*turns[:-1], with_reasoning(turns[-1], row)], media, row)
    return replace(in_order_of_calls(draft, turns), tools=tools)


def _nothing_to_train(turns: list[RawTurn]) -> RowError:
    if any(turn.role == "assistant" and (turn.calls or has_content(turn)) for turn in turns):
        cause = "every assistant turn with content has the weight 0 or lies in the prompt"
        return RowError("no answer", f"{cause}, so there is nothing to train on. Let one train, or remove the row.")
    return RowError("no answer", f"no assistant turn has any content, so there is nothing to train on. Add one. {GRPO}")


def read_instruction(row: Fields, media: RowMedia) -> list[Draft]:
    content = ContentReader(row, media)
    is_listed = _is_turns(unpack(row.peek(*PROMPTS), "prompt", TURNS))
    turns = take_prompt(row, content)
    if row.needs_answer or row.has(*RESPONSES):
        response = row.take_first(*RESPONSES)
        turns += _turns("assistant", unpack(response, "completion", TURNS) if is_listed else response, row, content)
    return [chat_draft(row, turns, media)]


def take_prompt(row: Fields, content: ContentReader) -> list[RawTurn]:
    """With any history before it."""
    refuse_prompt_extras(row)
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
    return turns + _turns("user", prompt, row, content)


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _turns(role: Role, value: Any, row: Fields, content: ContentReader) -> list[RawTurn]:
    if _is_turns(value):
        return read_turns(value, row, content, in_prompt=role == "user")  # TRL trains only the completion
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
    listed = as_list(as_entries(given) if plural else given)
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
