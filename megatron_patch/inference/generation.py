"""From rows to answers, in batches and in order."""

import hashlib
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_patch.data.browsing import Sample, Samples
from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.record import Box, Point, Record, Slot
from megatron_patch.data.skips import Skip, as_skip, skipping_failures
from megatron_patch.errors import UserError
from megatron_patch.inference.chat_model import Answer, ChatModel, check_answer_length
from megatron_patch.inference.decoding import Decoding
from megatron_patch.inference.outputs import json_lines, printable, progress
from megatron_patch.inference.placement import enough_memory
from megatron_patch.inference.questions import Question, Wording, question_of
from megatron_patch.inference.scoring import Scores, judge
from megatron_patch.tasks.chat.samples import EncodedSample


@dataclass(frozen=True)
class Job:
    model: ChatModel
    decoding: Decoding
    wording: Wording
    batch_size: int = 1


@dataclass
class AskedRow:
    sample: Sample
    line: dict[str, Any]  #: of the output
    question: Question | None = None  #: this and the prompt are None for a row that cannot be asked
    prompt: EncodedSample | None = None
    captioned: bytes | None = None  #: for a caption, a digest of its prompt and media


@dataclass
class Report:
    answered: int = 0
    cut: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  #: the first of each fault
    scores: dict[str, Scores] = field(default_factory=lambda: defaultdict(Scores))  #: by dataset

    def add(self, row: AskedRow) -> None:
        if row.question is None:
            self.faults[row.line["error"]] += 1
            self.examples.setdefault(row.line["error"], f"{row.sample.label}: {row.line['detail']}")
        else:
            self.answered += 1
            self.cut += not row.line["finished"]
            self.scores[row.sample.part].add(row.line, row.captioned)

    def __str__(self) -> str:
        lines = [f"Answered {self.answered:,} of {self.answered + self.faults.total():,} rows."]
        lines += [f"  {reason} ({count:,}): {self.examples[reason]}" for reason, count in self.faults.most_common()]
        if self.cut:
            lines.append(f"Answers cut at --max-new-tokens: {self.cut:,}.")
        for name, scores in self.scores.items():
            if means := scores.means():
                lines += ["", name] if len(self.scores) > 1 else [""]
                lines += [f"{title:<20}{value:7.2f}  over {count:,}" for title, value, count in means]
        return "\n".join(lines)


def answer_dataset(job: Job, samples: Samples, out: Path, limit: int | None = None, overwrite: bool = False) -> Report:
    """Writes one line for each of the first `limit` rows, also for those that cannot be asked."""
    limit = limit and min(limit, sys.maxsize)
    report, handles = Report(), itertools.islice(samples.choose(None), limit)
    with json_lines(out, overwrite) as write:
        for row in answers(job, map(samples.load, progress(handles, "Answering", limit or samples.known_size))):
            write(row.line)
            report.add(row)
        if not report.answered:
            raise UserError(printable(str(report)))
    return report


def answers(job: Job, rows: Iterable[Sequence[Sample]]) -> Iterator[AskedRow]:
    check_answer_length(job.model, job.decoding.max_new_tokens)
    prepared = (_prepare(job, samples) for samples in rows)
    # Not itertools.batched, which allocates a whole batch first.
    while batch := list(itertools.islice(prepared, min(job.batch_size, sys.maxsize))):
        asked = [(row, row.prompt) for row in batch if row.prompt is not None]
        for (row, _), answer in zip(asked, _generate(job, [prompt for _, prompt in asked]), strict=True):
            row.line |= _fields(row, answer, job.model)
        yield from batch


def _generate(job: Job, prompts: list[EncodedSample]) -> list[Answer]:
    with enough_memory("Lower --batch-size or data.seq_length."):
        return job.model.generate(prompts, job.decoding) if prompts else []


def _prepare(job: Job, samples: Sequence[Sample]) -> AskedRow:
    sample = samples[0]
    line: dict[str, Any] = {"id": sample.id, "source": sample.source, "row": sample.row}
    line |= {"columns": columns} if (columns := sample.columns()) else {}
    try:
        if isinstance(sample.record, Skip):
            raise sample.record
        question = question_of([each.record for each in samples if isinstance(each.record, Record)], job.wording)
        record, parts = question.record, itertools.chain.from_iterable(question.references)
        if any(isinstance(part, Box | Point) and part.image >= len(record.images) for part in parts):
            raise Skip("bad_record", "its answer has a box or point on an image that its question does not show")
        members = sample.members()
        with skipping_failures():
            prompt = job.model.prompt(f"{record.source} {record.row}", record, members)
        return AskedRow(sample, line, question, prompt, _digest(prompt, members) if question.is_caption else None)
    except (Skip, MediaError) as error:
        return AskedRow(sample, line | {"error": as_skip(error).reason, "detail": as_skip(error).detail})


def _digest(prompt: EncodedSample, members: Mapping[str, bytes]) -> bytes:
    media = (members[name] for visual, _ in prompt.visuals for name in visual.members)
    return hashlib.sha256(b"".join([prompt.text.tobytes(), *media])).digest()


def _fields(row: AskedRow, answer: Answer, model: ChatModel) -> dict[str, Any]:
    assert row.question and row.prompt
    grounding, images = model.inputs.grounding, [each for each, _ in row.prompt.visuals if each.modality == "image"]
    asked = grounding.write(row.question.record.turns[-1].parts, images)
    return {
        "question": "".join(f"<{part.modality}>" if isinstance(part, Slot) else part for part in asked),
        **({} if answer.reasoning is None else {"reasoning": answer.reasoning}),
        "answer": answer.text,
        "finished": answer.finished,
        "prompt_tokens": len(row.prompt.text),
        "answer_tokens": answer.tokens,
        **judge(answer.text, row.question, images, grounding),
    }
