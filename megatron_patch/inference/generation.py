"""From a batch of rows to their answers and scores."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from megatron_patch.data.browsing import Sample
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.record import Box, Point, Record, Slot
from megatron_patch.data.skips import Skip, as_skip, skipping_failures
from megatron_patch.inference.chat_model import Answer, ChatModel
from megatron_patch.inference.decoding import Asking
from megatron_patch.inference.journal import digest
from megatron_patch.inference.placement import WHOLE_MODEL, enough_memory
from megatron_patch.inference.questions import Question, first_fields, question_of
from megatron_patch.inference.scoring import Line, coverage, is_scored, judge, means
from megatron_patch.registry import METRICS
from megatron_patch.tasks.chat.samples import EncodedSample


@dataclass(frozen=True)
class AnsweredRow:
    line: dict[str, Any]  #: of the output
    label: str  #: where the user finds it
    prompt: str | None = None  #: a digest of all that the model was given; None for a row that cannot be asked
    captioned: str | None = None  #: for a caption, a digest of its prompt and media alone

    @property
    def to_score(self) -> Line:
        return self.line | ({"captioned": self.captioned} if self.captioned else {})


@dataclass
class Report:
    answered: int = 0
    cut: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  #: the first of each fault
    lines: dict[str, list[Line]] = field(default_factory=lambda: defaultdict(list))  #: the answered, by dataset
    metrics: Sequence[str] = ()

    @classmethod
    def of(cls, rows: Iterable[AnsweredRow], metrics: Sequence[str] = ()) -> Self:
        report = cls(metrics=metrics)
        for row in rows:
            if row.prompt is None:
                report.faults[row.line["error"]] += 1
                report.examples.setdefault(row.line["error"], f"{row.label}: {row.line['detail']}")
            else:
                report.answered += 1
                report.cut += not row.line["finished"]
                report.lines[row.line["dataset"]].append(row.to_score)
        return report

    def counts(self) -> list[str]:
        lines = [f"Answered {self.answered:,} of {self.answered + self.faults.total():,} rows."]
        lines += [f"  {reason} ({count:,}): {self.examples[reason]}" for reason, count in self.faults.most_common()]
        return lines + [f"Answers cut at --max-new-tokens: {self.cut:,}."] * bool(self.cut)

    def __str__(self) -> str:
        lines = self.counts()
        for name, own in self.lines.items():
            scores = [f"{title:<20}{value:7.2f}  over {count:,}" for title, value, count in means(own, self.metrics)]
            for metric in self.metrics:
                scores += coverage(METRICS[metric].title, sum(is_scored(metric, line) for line in own), len(own))
            if scores:
                lines += ["", name, *scores] if len(self.lines) > 1 else ["", *scores]
        return "\n".join(lines)


@dataclass(frozen=True)
class _Asked:
    row: AnsweredRow  #: still without its answer
    question: Question
    prompt: EncodedSample


def answer_batch(
    model: ChatModel, asking: Asking, rows: Iterable[Sequence[Sample]], known: Mapping[str, Answer] = {}
) -> list[AnsweredRow]:
    """The `known` answers, by the digests of their prompts, are scored but not generated again."""
    prepared = [_prepare(model, asking, samples) for samples in rows]
    asked = [each for each in prepared if isinstance(each, _Asked)]
    new = iter(_generate(model, asking, [each for each in asked if each.row.prompt not in known]))
    for each in asked:
        answer = known.get(str(each.row.prompt)) or next(new)
        each.row.line.update(_fields(each, answer, model, asking))
    return [each.row if isinstance(each, _Asked) else each for each in prepared]


def load_weights(model: ChatModel) -> None:
    with enough_memory(WHOLE_MODEL):
        _ = model.model


def _generate(model: ChatModel, asking: Asking, rows: list[_Asked]) -> list[Answer]:
    if not rows:
        return []
    load_weights(model)
    with enough_memory("Lower --batch-size or data.seq_length."):
        answers = model.generate([row.prompt for row in rows], asking.decoding)
    return [answer.calling(row.question.tools) for answer, row in zip(answers, rows, strict=True)]


def _prepare(model: ChatModel, asking: Asking, samples: Sequence[Sample]) -> _Asked | AnsweredRow:
    sample = samples[0]
    line = first_fields(sample)
    try:
        if isinstance(sample.record, Skip):
            raise sample.record
        question = question_of([each.record for each in samples if isinstance(each.record, Record)], asking.wording)
        record, parts = question.record, itertools.chain.from_iterable(question.references)
        if any(isinstance(part, Box | Point) and part.image >= len(record.images) for part in parts):
            raise Skip("bad_record", "its answer has a box or point on an image that its question does not show")
        members = sample.members()
        with skipping_failures():
            prompt = model.prompt(f"{record.source} {record.row}", record, members)
        visuals = [visual for visual, _ in prompt.visuals]
        shown = digest(prompt.text.tobytes(), *(members[name] for each in visuals for name in each.members))
    except (Skip, MediaError) as error:
        return AnsweredRow(line | {"error": as_skip(error).reason, "detail": as_skip(error).detail}, sample.label)
    given = digest(shown.encode(), ascii((prompt.__key__, visuals)).encode())  # the key seeds its sampling
    return _Asked(AnsweredRow(line, sample.label, given, shown if question.is_caption else None), question, prompt)


def _fields(row: _Asked, answer: Answer, model: ChatModel, asking: Asking) -> dict[str, Any]:
    grounding, images = model.inputs.grounding, [each for each, _ in row.prompt.visuals if each.modality == "image"]
    parts = grounding.write(row.question.asked, images)
    asked = "".join(f"<{part.modality}>" if isinstance(part, Slot) else str(part) for part in parts)
    return {
        "question": asked,
        **({} if answer.reasoning is None else {"reasoning": answer.reasoning}),
        "answer": answer.text,
        **({} if row.question.tools is None else {"tool_calls": list(answer.calls)}),
        "finished": answer.finished,
        "prompt_tokens": len(row.prompt.text),
        "answer_tokens": answer.tokens,
        **judge(answer.text, asked, row.question, images, grounding, asking.metrics, answer.calls),
    }
