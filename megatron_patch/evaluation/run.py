"""`evaluate` on one rank."""

import gc
import sys
from contextlib import ExitStack
from dataclasses import replace

import torch

from megatron_patch.checkpoint.hub import fetching_together
from megatron_patch.errors import UserError, printable
from megatron_patch.evaluation.losses import Measured, measure
from megatron_patch.evaluation.models import Candidate, open_candidates
from megatron_patch.evaluation.request import Request
from megatron_patch.evaluation.results import Evaluation, Outcome, conclude
from megatron_patch.evaluation.rows import SurveyedRow, survey
from megatron_patch.inference.answering import answer_rows, open_journal
from megatron_patch.inference.generation import AnsweredRow
from megatron_patch.inference.team import Team
from megatron_patch.runtime.groups import init_groups, long_timeout_group

_ADVICE = {
    "no_labels": " Name the answers' column with --answer, or get the model's own with `generate --data`.",
    "too_long": " Raise data.seq_length.",
}


def run_evaluation(request: Request, device: str) -> Evaluation:
    """Only the first rank's result has the predictions."""
    team = Team(everyone := long_timeout_group())
    with fetching_together(team.rank, team.gather):
        candidates = open_candidates(request, device, team.size)
    surveyed = survey(request.rows, request.asking.wording, team)
    groups = init_groups(candidates[0].layout, everyone, candidates[0].config.runtime.timeout_minutes)
    outcomes = []
    with ExitStack() as journals:  # a finished model's answers stay until all are written
        for candidate in candidates:
            if team.rank == 0:
                print(printable(f"Evaluating {candidate.name}: {candidate.layout}"), file=sys.stderr, flush=True)
            measured = measure(candidate, request, surveyed, groups)
            _free_memory()
            answered = _answer(candidate, request, team, journals) if request.asking.metrics else []
            _free_memory()
            if team.rank == 0:
                _require_results(candidate, surveyed, measured, answered)
                outcomes.append(Outcome.of(candidate, request, surveyed, measured, answered))
        own = conclude(request, outcomes) if team.rank == 0 else None
    shared = team.on_first(lambda: own and replace(own, predictions=[]))
    assert shared is not None
    return own or shared


def _answer(candidate: Candidate, request: Request, team: Team, journals: ExitStack) -> list[AnsweredRow]:
    model, asking, rows = candidate.chat_model(), request.asking, request.rows
    out = request.outputs.beside(".jsonl") if request.outputs else None
    journal = open_journal(model, asking, rows, out, team, journals) if out else None
    return answer_rows(model, asking, rows, team, journal)


def _free_memory() -> None:
    gc.collect()  # a model is held by cycles
    torch.cuda.empty_cache()


def _require_results(
    candidate: Candidate, surveyed: list[SurveyedRow], measured: Measured, answered: list[AnsweredRow]
) -> None:
    if measured.figures["eval_labelled_tokens"] or any(row.prompt for row in answered):
        return
    reason = next(iter(measured.figures["skipped"]), "no_labels")  # they are sorted by count
    examples = (f", as in {row.label}: {row.fault}" for row in surveyed if row.fault and row.fault.reason == reason)
    cause = f"The commonest cause is {reason}{next(examples, '').rstrip('.')}.{_ADVICE.get(reason, '')}"
    raise UserError(printable(f"{candidate.name} has no result for any row. {cause}"))
