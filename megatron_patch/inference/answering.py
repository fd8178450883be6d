"""A dataset's answers: shared over the ranks, noted as they come, and gathered in the order of the rows."""

import itertools
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_patch.checkpoint.hub import fetching_together
from megatron_patch.errors import UserError, printable
from megatron_patch.inference.chat_model import ChatModel, check_answer_length, open_chat_model
from megatron_patch.inference.decoding import Asking
from megatron_patch.inference.generation import AnsweredRow, Report, answer_batch
from megatron_patch.inference.journal import Journal, job_digest, journal_for
from megatron_patch.inference.outputs import progress, write_lines
from megatron_patch.inference.placement import require_room_for
from megatron_patch.inference.selection import Selection
from megatron_patch.inference.team import Team
from megatron_patch.runtime.groups import long_timeout_group
from megatron_patch.runtime.launch import plan_launch, run_ranks


def open_journal(
    model: ChatModel, asking: Asking, rows: Selection, out: Path, team: Team, stack: ExitStack
) -> Journal | None:
    """All ranks call it, and the first gets it. Scores are never reused, and a batch's size may change."""
    job = job_digest(model, asking.decoding, asking.wording, rows, together=team.size > 1)
    return stack.enter_context(journal_for(out, job)) if team.rank == 0 else None


def answer_rows(
    model: ChatModel, asking: Asking, rows: Selection, team: Team, journal: Journal | None
) -> list[AnsweredRow]:
    """On the first rank, one for each row, also for those that cannot be asked.

    The ranks take the batches in turn, so each batch is the one that a single process would make.
    """
    known = team.on_first(lambda: journal.answers if journal else {})
    samples, handles = rows.open()
    if team.rank == 0:
        handles = iter(progress(handles, "Answering", rows.most(samples)))
    answered, size = [], asking.batch_size
    # Not itertools.batched, which allocates a whole batch first.
    while some := list(itertools.islice(handles, min(size * team.size, sys.maxsize))):
        own = some[team.rank * size : (team.rank + 1) * size]
        batches = team.gather(answer_batch(model, asking, map(samples.load, own), known))
        for row in itertools.chain(*batches) if team.rank == 0 else ():
            answered.append(row)
            if journal and row.prompt and row.prompt not in known:
                journal.add(row.line, row.prompt)
    return answered


@dataclass(frozen=True)
class DatasetJob:
    """`generate --data`."""

    model: str
    base: str | None
    settings: Sequence[str]
    dtype: torch.dtype
    device: torch.device
    asking: Asking
    rows: Selection
    out: Path
    overwrite: bool

    def run(self, ranks: int) -> str | None:
        """Returns the report, but not on a launcher's other ranks. One rank is this process."""
        if ranks == 1:
            return self._run(Team())
        return run_ranks(plan_launch(self.device.type, ranks, fewest_ranks=1), self._run_on_rank)

    def _run(self, team: Team) -> str | None:
        with fetching_together(team.rank, team.gather):
            model = open_chat_model(self.model, self.dtype, self.device, base=self.base, settings=self.settings)
        check_answer_length(model, self.asking.decoding.max_new_tokens)
        require_room_for(model.source, self.dtype, self.device)
        with ExitStack() as stack:
            journal = open_journal(model, self.asking, self.rows, self.out, team, stack)
            answered = answer_rows(model, self.asking, self.rows, team, journal)
            if team.rank > 0:
                return None
            report = Report.of(answered, self.asking.metrics)
            if not report.answered:
                raise UserError(printable(str(report)))
            write_lines(self.out, (row.line for row in answered), self.overwrite)
        return str(report)

    def _run_on_rank(self) -> str | None:
        report = self._run(team := Team(long_timeout_group()))
        team.gather(None)  # the first may write for longer than the default group waits
        return report
