"""Token ids, labels and pixels, set against what transformers' processor makes of the same rows."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from megatron_patch.data.media.errors import MediaError
from megatron_patch.data.prefixes import shared_length
from megatron_patch.data.record import Settings
from megatron_patch.data.skips import Skip, describe, skipping_failures
from megatron_patch.models.common.labels import IGNORED
from megatron_patch.tasks.chat.encoder import ChatTaskEncoder
from megatron_patch.tasks.chat.task import ChatTask
from megatron_patch.tasks.chat.template import stop_for_template
from megatron_patch.verification.processor import NotComparable, Processor
from megatron_patch.verification.rows import StoredRow

PIXEL_TOLERANCE = 1e-5  #: after normalising. One 8-bit level is some hundred times as much
_ANY_LENGTH = 1 << 30  # transformers neither shrinks a row nor splits a document


@dataclass
class InputReport:
    rows: int
    compared: int = 0
    differences: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)  #: what was not compared as it is, with its number of rows

    def __str__(self) -> str:
        heading = "Token ids, labels and pixels against transformers' processor"
        lines = [f"{heading}: {self.compared} of {self.rows} rows compared, {len(self.differences)} differ"]
        lines += [f"  {difference}" for difference in self.differences]
        lines += [f"  note, for {count} of them: {note}" for note, count in self.notes.items()]
        return "\n".join(lines)


def compare_inputs(task: ChatTask, rows: list[StoredRow]) -> InputReport:
    """The processor is the one that an export of this run would have."""
    report, location = InputReport(len(rows)), task.source.location
    inputs = task.inputs
    if task.config.data.decode != "exact":
        inputs = location.family.inputs(location.files, replace(task.config.data, decode="exact"))
        report.notes["compared with data.decode=exact"] = len(rows)
    encoder = ChatTaskEncoder(inputs, _ANY_LENGTH, augment=False)
    try:
        processor = Processor(task.source, inputs)
    except NotComparable as reason:
        report.differences.append(f"transformers cannot load this model's processor: {reason}")
        return report
    for key, stored, members in rows:
        # The processor can neither draw an answer nor follow a dataset's own settings.
        record = replace(stored, answers=stored.answers[:1], answer_weights=(), settings=Settings())
        try:
            with skipping_failures():
                (piece,) = encoder.tokenize(key, record, random.Random(0))
                sample = encoder.add_pixels(piece, members)
            found = encoder.batch([sample]).to_transformers()
            expected, notes = processor(record, members, [visual for _, visual in piece.spans])
        except (NotComparable, Skip, MediaError) as reason:
            stop_for_template(reason)
            report.notes[f"not compared, since {reason}"] += 1
            continue
        report.compared += 1
        report.notes.update(notes)
        if stored.settings != record.settings:
            report.notes["compared without its dataset's own max_dynamic_patch and data_augment"] += 1
        if difference := _first_difference(found, expected, inputs.tokenizer):
            report.differences.append(f"{describe(record)}: {difference}")
    return report


def _first_difference(found: dict[str, Any], expected: dict[str, torch.Tensor], tokenizer: Any) -> str | None:
    ours, theirs = found["input_ids"][0].tolist(), expected["input_ids"][0].tolist()
    if ours != theirs:
        place = shared_length(ours, theirs)
        from_there = [tokenizer.decode(ids[place : place + 6]) for ids in (ours, theirs)]
        difference = f"from token {place} on we have {from_there[0]!r}, and transformers {from_there[1]!r}"
        if "".join(tokenizer.decode(ours).split()) == "".join(tokenizer.decode(theirs).split()):
            difference += ". They differ only in white space: strip it from the row, or unset data.keep_whitespace"
        return difference
    if "labels" in expected and len(differing := (found["labels"] != expected["labels"]).nonzero()):
        place = int(differing[0, 1])
        verb = "is not trained, but should be" if found["labels"][0, place] == IGNORED else "must not be trained"
        return f"the label of token {place}, {tokenizer.decode(ours[place])!r}, {verb}"
    for name in sorted(expected.keys() - {"input_ids", "labels"}):
        value = expected[name]
        if name not in found or found[name].shape != value.shape:
            shape = tuple(found[name].shape) if name in found else None
            return f"{name} has the shape {shape}, and transformers' has {tuple(value.shape)}"
        if not (distance := float((found[name] - value).abs().max())) <= PIXEL_TOLERANCE:
            return f"{name} differs by up to {distance:.1e}"
    return None
