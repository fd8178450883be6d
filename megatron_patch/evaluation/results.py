"""What an evaluation hands back, prints and writes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from megatron_patch.config.data import READING_KEYS
from megatron_patch.errors import printable
from megatron_patch.evaluation.comparison import LOSS, TOKEN_ACCURACY, Evaluated, compare
from megatron_patch.evaluation.losses import Measured
from megatron_patch.evaluation.models import Candidate
from megatron_patch.evaluation.outputs import Outputs
from megatron_patch.evaluation.page import write_page
from megatron_patch.evaluation.pictures import open_pictures
from megatron_patch.evaluation.request import Request, as_words
from megatron_patch.evaluation.rows import SurveyedRow
from megatron_patch.evaluation.runs import task_keys
from megatron_patch.files import write_json, writing
from megatron_patch.inference.generation import AnsweredRow, Report
from megatron_patch.inference.outputs import require_still_free, write_lines
from megatron_patch.version import __version__

_IN_EVERY_TASK = (LOSS, TOKEN_ACCURACY, "eval_labelled_tokens", "eval_samples", "eval_skipped")


@dataclass(frozen=True, repr=False)
class Evaluation(Mapping[str, Any]):
    """Reads like the JSON file, and prints as the command does."""

    summary: dict[str, Any]
    predictions: list[list[dict[str, Any]]]  #: for each model, a line for each row
    files: list[Path]
    text: str

    def __getitem__(self, name: str) -> Any:
        return self.summary[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.summary)

    def __len__(self) -> int:
        return len(self.summary)

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Outcome:
    """Of one model."""

    evaluated: Evaluated
    summary: dict[str, Any]
    remarks: list[str]

    @classmethod
    def of(
        cls,
        candidate: Candidate,
        request: Request,
        surveyed: list[SurveyedRow],
        measured: Measured,
        answered: list[AnsweredRow],
    ) -> Self:
        origin = {"model": candidate.entry.path, "step": candidate.step}
        lines = [origin | row.fields | losses for row, losses in zip(surveyed, measured.rows, strict=True)]
        if answered:
            for line, answer in zip(lines, answered, strict=True):
                line |= answer.to_score
        else:
            for line, row in zip(lines, surveyed, strict=True):
                line |= {"error": row.fault.reason, "detail": row.fault.detail} if row.fault else row.texts
        evaluated, metrics = Evaluated(candidate.name, lines, measured.figures), request.asking.metrics

        (alone,) = compare([evaluated], metrics).to_json()["models"]
        figures = dict(measured.figures)
        datasets = {
            name: own | {"scores": _scores(alone["datasets"].get(name, {}) if "datasets" in alone else alone, metrics)}
            for name, own in figures.pop("datasets").items()
        }
        summary = figures | {"scores": _scores(alone, metrics), "datasets": datasets} | origin
        summary |= {"input_tokens": measured.input_tokens, "commit": candidate.commit, "keys": candidate.keys(request)}
        remarks = list(_remarks(candidate, measured.figures, surveyed))
        if answered:
            report = Report.of(answered)
            summary["answers"] = {"answered": report.answered, "cut": report.cut, "errors": dict(report.faults)}
            remarks += report.counts()
        return cls(evaluated, summary, remarks)


def conclude(request: Request, outcomes: list[Outcome]) -> Evaluation:
    """The figures at the top are the first model's. A model's own cover all its rows, and the comparison's only those
    that all models have."""
    asking, rows, outputs = request.asking, request.rows, request.outputs
    evaluated = [each.evaluated for each in outcomes]
    comparison, models = compare(evaluated, asking.metrics), [each.summary for each in outcomes]
    if outputs:
        models = [each | {"predictions": path.name} for each, path in zip(models, outputs.predictions, strict=True)]
    reading = {name: value for name in READING_KEYS if (value := getattr(rows.config, name))}
    data = {"path": rows.config.path, "split": rows.split or ("val" if rows.sharded else None), "limit": rows.limit}
    summary = models[0] | {
        "data": data | {"rows": len(evaluated[0].lines)} | reading,
        "wording": asdict(asking.wording),
        "decoding": asdict(asking.decoding) | {"batch_size": asking.batch_size} if asking.metrics else None,
        "models": models,
        "comparison": comparison.to_json() if len(models) > 1 else None,
        "version": __version__,
    }
    predictions = [list(map(_finite, each.lines)) for each in evaluated]
    if outputs:
        with _all_or_none(outputs):
            if outputs.page:
                write_page(outputs.page, evaluated, asking.metrics, partial(open_pictures, rows))
            for path, lines in zip(outputs.predictions, predictions, strict=True):
                write_lines(path, lines, outputs.overwrite)
            write_json(outputs.summary, summary)
            for path in outputs.leftovers():
                path.unlink()
    remarks = ["\n  ".join([each.evaluated.name, *each.remarks]) for each in outcomes]
    if len(tasks := dict.fromkeys(each["keys"]["train.task"] for each in models)) > 1:
        remarks.append(
            f"The losses are those of different tasks, {' and '.join(tasks)}. train.task chooses one for all."
        )
    elif differing := [name for name in task_keys() if len({str(each["keys"].get(name)) for each in models}) > 1]:
        remarks.append(f"The losses are defined differently. To compare them, set {' and '.join(differing)}.")
    remarks += _unequal_inputs(outcomes)
    files = outputs.files if outputs else []
    wrote = f"Wrote {', '.join(map(str, files))}." if files else ""
    text = "\n\n".join(filter(None, ["\n".join([*remarks, *request.notes]), str(comparison), wrote]))
    return Evaluation(summary, predictions, files, printable(text))


@contextmanager
def _all_or_none(outputs: Outputs) -> Iterator[None]:
    """Some of the files would be in the way of the same command."""
    for path in outputs.files:
        require_still_free(path, outputs.overwrite)
    new = [path for path in outputs.files if not path.exists()]
    try:
        with writing(outputs.summary):
            yield
    except BaseException:
        for path in new:
            path.unlink(missing_ok=True)
        raise


def _unequal_inputs(outcomes: list[Outcome]) -> Iterator[str]:
    """A model that is shown more of an image has a lower loss for that alone."""
    first, *others = outcomes
    for other in others:
        counts, keys = ([each.summary[name] for each in (first, other)] for name in ("input_tokens", "keys"))
        if counts[0] != counts[1]:
            names = [name for name in keys[0] | keys[1] if name.startswith("data.")]
            differing = " and ".join(name for name in names if keys[0].get(name) != keys[1].get(name))
            yield (
                f"{other.evaluated.name} read {counts[1]:,} input tokens, and {first.evaluated.name} {counts[0]:,}. "
                f"To show them the same, set {differing or 'a media budget, such as data.max_pixels or data.max_tiles'}"
                f"{'' if differing else ', unless their tokenizers or templates differ'}."
            )


def _scores(figures: Mapping[str, Any], metrics: tuple[str, ...]) -> dict[str, float | None]:
    return {name: figures.get(name) for name in metrics}


def _finite(line: dict[str, Any]) -> dict[str, Any]:
    """JSON has no other numbers."""
    return line if line["loss"] is None or math.isfinite(line["loss"]) else line | {"loss": None}


def _remarks(candidate: Candidate, figures: dict[str, Any], surveyed: list[SurveyedRow]) -> Iterator[str]:
    if keys := candidate.entry.keys:
        yield f"As in its run: {as_words(keys)}"
    if keys := candidate.entry.lent:
        yield f"As in the run whose data these are: {as_words(keys)}"
    if reference := candidate.reference:
        yield f"Its reference is {reference.name}."
    if measures := [name for name in figures if name.startswith("eval_") and name not in _IN_EVERY_TASK]:
        named = (name for name in (LOSS, *measures) if figures[name] is not None)
        yield f"With its task's own terms and measures: {', '.join(f'{name} {figures[name]:.4f}' for name in named)}"
    for name, own in figures["datasets"].items():
        for reason, count in own["skipped"].items():
            faulty = (row for row in surveyed if row.dataset == name and row.fault and row.fault.reason == reason)
            example = next((f", such as {row.label}: {row.fault}" for row in faulty), "")
            yield f"The loss skips {count:,} sample(s) of {name} as {reason}{example}"
