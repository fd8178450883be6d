"""What sharding tells the user: its progress, the count of rows, and the list of those rejected."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from megatron_patch.data.shards.format import REJECTED_NAME, SplitPart
from megatron_patch.data.shards.samples import Outcome, ShardJob
from megatron_patch.data.sources.finishing import Remarks
from megatron_patch.data.sources.row import Stated
from megatron_patch.data.sources.splits import UNSTATED

_REJECTION_KEYS = ("file", "row", "line", "id", "cause", "reason")
_MOST_REASONS = 30
_FILES_SHOWN = 3


@dataclass
class ShardReport:
    read: int = 0  #: rows; always `written` + `rejected`
    written: int = 0
    rejected: int = 0
    train: int = 0  #: samples; a row with several captions gives one for each
    val: int = 0
    test: int = 0
    documents: int = 0  #: of those samples
    payloads: Counter[str] = field(default_factory=Counter)  #: by kind of record, the things in those samples
    parts: dict[str, list[SplitPart]] = field(default_factory=dict)  #: of the splits that keep datasets apart
    changes: Counter[str] = field(default_factory=Counter)  #: what was clipped, turned or left out, with no rejection
    causes: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  #: the first rejection of each cause
    remarks: Remarks = field(default_factory=Remarks)  #: on written rows
    placed: Counter[Stated] = field(default_factory=Counter)  #: rows, by their split and the reason for it
    files: dict[Stated, dict[str, None]] = field(default_factory=dict)  #: the first few that those came from
    rejected_tests: int = 0  #: of the rejected rows, those of the test split
    overlaps: list[str] = field(default_factory=list)
    share_read: float = 1.0  #: of the training files' bytes

    def count_placed(self, split: Stated, file: str) -> None:
        if split not in self.placed and len(self.placed) >= _MOST_REASONS:
            split = Stated(split.split, "for other reasons")
        self.placed[split] += 1
        if len(files := self.files.setdefault(split, {})) <= _FILES_SHOWN:
            files[file] = None

    def count_written(self, outcome: Outcome) -> None:
        self.written += 1
        self.documents += len(outcome.samples) * outcome.is_document
        self.payloads.update(outcome.payloads)
        self.changes.update(outcome.changes)
        self.remarks.count(outcome.unused_fields, outcome.typed_tokens)

    def count_rejected(self, path: Path, job: ShardJob, outcome: Outcome, log: TextIO) -> None:
        assert outcome.error
        cause, line = outcome.error.cause, job.row.line
        self.rejected += 1
        self.rejected_tests += outcome.split.split == "test"
        self.causes[cause] += 1
        place = f"{path}, row {job.number}" + (f" (line {line})" if line not in (None, 1, job.number) else "")
        self.examples.setdefault(cause, f"{place}: {outcome.error.detail}")
        values = (str(path), job.number, line, outcome.id, cause, str(outcome.error))
        log.write(json.dumps(dict(zip(_REJECTION_KEYS, values, strict=True)), ensure_ascii=False) + "\n")

    @property
    def share_rejected(self) -> float:
        """Published test sets often lack their answers, so their rows count only if there is nothing else."""
        has_others = any(stated.split != "test" for stated in self.placed)
        return (self.rejected - self.rejected_tests * has_others) / self.read

    @property
    def names_splits(self) -> bool:
        return any(split.why != UNSTATED for split in self.placed)

    def row_counts(self) -> str:
        return f"Rows: {self.read} read, {self.written} written, {self.rejected} rejected."

    def so_far(self) -> str:
        return f"Sharding: {self.written:,} written, {self.rejected:,} rejected"

    def summary(self) -> str:
        test = f", {self.test} test" if self.test else ""
        lines = [self.row_counts(), f"Samples: {self.train} train, {self.val} val{test}."]
        for stated, count in self.placed.items() if self.names_splits else ():
            names = [*self.files[stated]][:_FILES_SHOWN] + ["others"] * (len(self.files[stated]) > _FILES_SHOWN)
            lines.append(f"  To {stated.split}: {count} row(s) of {', '.join(names)}, {stated.why}.")
        lines += self.overlaps
        for split, parts in self.parts.items():
            sizes = (f"{p.name} {p.samples} x {p.repeats}" if p.repeats > 1 else f"{p.name} {p.samples}" for p in parts)
            lines.append(f"Datasets in {split}: {', '.join(sizes)}.")
        lines += [f"{kind.capitalize()}: {count}." for kind, count in self.payloads.items()]
        lines += [f"{what[0].upper()}{what[1:]}: {count}." for what, count in sorted(self.changes.items()) if count]
        if self.documents:
            lines.append(f"Documents, which train whole and without the chat template: {self.documents}.")
        lines += [f"Rejected, {cause} ({n}): {self.examples[cause]}" for cause, n in self.causes.most_common()]
        lines += self.remarks.lines("rows")
        return "\n".join(lines).encode(errors="backslashreplace").decode()


def is_failed_run(folder: Path) -> bool:
    """Whether a folder holds nothing but the list of rejected rows that a failed run left there."""
    if not folder.is_dir() or [path.name for path in folder.iterdir()] != [REJECTED_NAME]:
        return False
    try:
        with (folder / REJECTED_NAME).open("rb") as file:
            return tuple(json.loads(file.readline())) == _REJECTION_KEYS
    except (OSError, ValueError, TypeError):
        return False
