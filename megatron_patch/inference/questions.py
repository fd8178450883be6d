"""The question that a row asks."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.data.browsing import AnnotationSamples, Sample
from megatron_patch.data.record import TEXT_KINDS, Part, Record, Slot, Turn, Weight
from megatron_patch.data.shards.samples import ShardJob
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.reading import Reading
from megatron_patch.data.sources.row import Row, Source
from megatron_patch.errors import UserError
from megatron_patch.inference.calls import ToolCall, tool_calls
from megatron_patch.inference.decoding import Wording


def first_fields(sample: Sample) -> dict[str, Any]:
    """Those with which a row's line begins."""
    line = {"id": sample.id, "dataset": sample.part, "source": sample.source, "row": sample.row}
    return line | ({"columns": columns} if (columns := sample.columns()) else {})


def typed_row(content: dict[str, Any], reading: Reading, number: int = 1) -> list[Sample]:
    """Read like a row of a file, so that its markers and media mean the same."""
    row = Row(content, 0, 1.0)
    samples = AnnotationSamples("prompt", [Source(Path("prompt"), iter([row]))], reading, needs_answers=False)
    return [replace(sample, columns=dict) for sample in samples.load(ShardJob(0, number, row))]


def one_row(
    prompt: str, images: Sequence[Path], videos: Sequence[Path], config: DataConfig, tools: Path | None = None
) -> list[Sample]:
    given: dict[str, Any] = {"images": list(map(str, images)), "videos": list(map(str, videos))}
    if tools:
        given["tools"] = _read_tools(tools)
    reading = Reading(list(map(Path, config.media_root)), bit_depth=config.bit_depth)
    row = typed_row({"messages": [{"role": "user", "content": prompt}], **given}, reading)
    if isinstance(fault := row[0].record, Skip):
        raise UserError(f"Cannot ask this: {fault}")
    return row


def _read_tools(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read --tools {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"--tools {file} is not valid JSON: {error}. Give a list of function definitions.") from None


type Reference = tuple[Part, ...]


@dataclass(frozen=True)
class Question:
    record: Record  #: without the answer
    references: list[Reference]
    is_caption: bool = False
    votes: Sequence[str] = ()  #: each answer once for every person who gave it
    tools: Sequence[str] | None = None  #: None if no answer to it would be a call
    calls: Sequence[ToolCall] = ()  #: of its reference

    @property
    def asked(self) -> tuple[Part, ...]:
        """The last question, which calls and results may follow."""
        return self.record.turns[_last_question(self.record.turns)].parts


def question_of(records: Sequence[Record], wording: Wording) -> Question:
    """`records` are those of one row: one, or one for each of its captions."""
    record = records[0]
    if record.payload:
        record = record.payload.as_chat(record) or record
    if record.kind not in TEXT_KINDS:
        raise Skip(
            "wrong_kind",
            f"it holds {record.kind}, and no question. Use the command of its task, such as `megatron-patch caption`",
        )
    if record.kind == "document":
        return _about_document(records, wording)
    turns, references, calls = record.turns, _answers(record), []
    if turns and turns[-1].role == "assistant":
        turns, last = turns[:-1], turns[-1]
        parts, calls = tuple(part for part in last.parts if not isinstance(part, Weight)), tool_calls(last.calls)
        references = [parts] if (parts or calls) and not last.context else []  # one of weight 0 may be wrong
    if not turns or turns[-1].role not in ("user", "tool"):
        raise Skip("bad_record", "it does not end with a question, or with a question and its answer")
    tools = record.tools if record.uses_tools else None
    return Question(_worded(record, turns, wording), references, votes=_votes(record), tools=tools, calls=calls)


def reworded(record: Record, wording: Wording) -> Record:
    """With its answer, after the question that `question_of` asks."""
    if wording == Wording():
        return record
    question = question_of([record], wording)
    if record.payload:
        raise Skip("wrong_kind", f"it is a {record.kind}, whose loss is measured only without --prompt and --system")
    asked = replace(question.record, images=record.images, videos=record.videos)
    if record.answers:
        return replace(asked, kind="vqa")
    answers = [Turn("assistant", parts) for parts in question.references]
    if answers and record.kind == "chat":  # with its reasoning, calls and weights
        answers = [record.turns[-1]]
    return replace(asked, turns=(*asked.turns, *answers))


def _about_document(records: Sequence[Record], wording: Wording) -> Question:
    """The text after the last medium is a caption, and so a reference. A text without media is continued."""
    record = records[0]
    parts = [part for turn in record.turns for part in turn.parts]
    end = max((place + 1 for place, part in enumerate(parts) if isinstance(part, Slot)), default=len(parts))
    if references := _answers(record):
        end = len(parts)
    else:
        references = [rest for each in records for turn in each.turns if (rest := turn.parts[end:])]
    if wording.prompt:
        record = _worded(record, [Turn("user", tuple(parts[:end]))], wording)
    elif wording.system:
        raise Skip("wrong_kind", "it is a document, which takes --system only with --prompt")
    else:
        record = replace(record, turns=(Turn("assistant", tuple(parts[:end])),))
    return Question(record, references, is_caption=True)


def _worded(record: Record, turns: Sequence[Turn], wording: Wording) -> Record:
    turns = list(turns)
    if wording.prompt:
        last = turns[place := _last_question(turns)]
        after_text = any(not isinstance(part, Slot) for part in last.parts[-1:])
        turns[place] = replace(last, parts=(*last.parts, f"\n{wording.prompt}" if after_text else wording.prompt))
    if wording.system is not None:
        turns = [Turn("system", (wording.system,)), *(turn for turn in turns if turn.role != "system")]
    shown = [part.modality for turn in turns for part in turn.parts if isinstance(part, Slot)]
    images, videos = record.images[: shown.count("image")], record.videos[: shown.count("video")]
    return replace(record, kind="chat", turns=tuple(turns), images=images, videos=videos)


def _last_question(turns: Sequence[Turn]) -> int:
    return max((place for place, turn in enumerate(turns) if turn.role == "user"), default=-1)


def _answers(record: Record) -> list[Reference]:
    """One of weight 0 is not a right answer."""
    weighted = zip(record.answers, record.answer_weights or itertools.repeat(1.0), strict=False)
    return [(answer,) for answer, weight in weighted if weight]


def _votes(record: Record) -> list[str]:
    """Whole weights are counts. Other weights say nothing of how many people there were."""
    weights = record.answer_weights or [1] * len(record.answers)
    if len(weights) != len(record.answers) or not all(weight in range(101) for weight in weights):
        return []
    return [answer for answer, weight in zip(record.answers, weights, strict=True) for _ in range(int(weight))]
