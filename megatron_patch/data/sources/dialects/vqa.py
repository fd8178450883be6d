"""A question with one answer, or with several that may be weighted."""

from dataclasses import replace
from typing import Any

from megatron_patch.data.sources.dialects.content import ContentReader
from megatron_patch.data.sources.dialects.conversation import has_content, take_system
from megatron_patch.data.sources.dialects.instruction import refuse_prompt_extras
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.fields import PROMPTS, Fields, as_list, as_number, as_text, is_empty, show
from megatron_patch.data.sources.media_fields import RowMedia
from megatron_patch.data.sources.placement import RawTurn, place_media
from megatron_patch.data.sources.row import RowError

ANSWERS = ("answers", "answer", "multiple_choice_answer")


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
    given = row.take_first(*ANSWERS)
    if is_empty(given) and not row.needs_answer:
        return (), ()
    if not plural and len(as_list(given)) in (2, 4) and all(isinstance(n, int | float) for n in given):
        raise RowError(
            "ambiguous row",
            f"`answer` is {show(given)}, which may be a point, a box or several answers. "
            "Write a point or a box as a string, or name the field `answers`.",
        )
    weights = as_list(row.take("answer_weights", "weights", "answer_scores", "scores"))
    if isinstance(row.left.get("weight"), list) and not weights:
        weights = row.take("weight")
    if plural and isinstance(given, dict) and all(isinstance(n, int | float) for n in given.values()):
        given = [{"answer": answer, "weight": weight} for answer, weight in given.items()]
    entries = [_entry(entry, row) for entry in as_list(given)]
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


def _entry(entry: Any, row: Fields) -> tuple[Any, Any]:
    if not isinstance(entry, dict):
        return entry, None
    fields = row.inner(entry, "an answer")
    answer, weight = fields.take("answer", "text"), fields.take("weight", "score")
    fields.take("answer_id")
    fields.finish("answers.")
    return answer, weight
