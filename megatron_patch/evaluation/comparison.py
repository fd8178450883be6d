"""Several models on the same rows: their scores, and each one's difference from the first."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_patch.errors import printable
from megatron_patch.evaluation.intervals import Interval, agresti_min, jackknife
from megatron_patch.inference.metrics import ratio
from megatron_patch.inference.scoring import Line, counts_of, coverage, draws_of, is_scored, sums_to_score
from megatron_patch.registry import METRICS

LOSS, TOKEN_ACCURACY = "eval_loss", "eval_token_accuracy"
_PER_LABEL = {LOSS: "loss", TOKEN_ACCURACY: "correct"}
_UNBOUNDED = (LOSS, "cider_d")

type Paired = tuple[Line, ...]  #: a row as each model saw it


@dataclass(frozen=True)
class Evaluated:
    """All models have a line for each row, in one order. It may have a summed `loss` with `labels` and `correct`, and
    the fields of `generate --data`. Lines that are `captioned` alike count as one draw in an interval.
    """

    name: str
    lines: Sequence[Line]
    overall: Mapping[str, Any] = field(default_factory=dict)  #: as in a run's evaluation line


@dataclass(frozen=True)
class Estimate:
    value: float
    difference: float | None = None  #: from the first model, if the two can be compared
    interval: Interval | None = None


@dataclass(frozen=True)
class Column:
    name: str
    rows: int  #: those that every model has this measure for
    estimates: list[Estimate]  #: one for each model

    @property
    def title(self) -> str:
        return title_of(self.name)

    def cells(self, model: int) -> tuple[str, str, str]:
        """The value, the difference and its interval."""
        own = self.estimates[model]
        ends = [formatted(self.name, end, "+") for end in own.interval or ()]
        difference = "n/a" if own.difference is None else formatted(self.name, own.difference, "+")
        return formatted(self.name, own.value), difference, " to ".join(ends) or "n/a"


@dataclass(frozen=True)
class Comparison:
    models: list[str]
    columns: list[Column]  #: over all rows
    datasets: dict[str, list[Column]]  #: empty unless there are several
    notes: list[str]  #: what was left out, and what cannot be compared

    def table(self) -> list[list[str]]:
        """Its first row is the head. A row of one cell names a dataset, and an indented one belongs to a model."""
        table = [["Model", *(column.title for column in self.columns)]]
        for heading, columns in [("All datasets", self.columns), *self.datasets.items()]:
            table += [[heading]] if self.datasets else []
            by_name = {column.name: column for column in columns}
            own = [by_name.get(column.name) for column in self.columns]
            for number, model in enumerate(self.models):
                labels = (model, "  difference", "  95% interval") if number else (model,)
                cells = [column.cells(number) if column else ("", "", "") for column in own]
                table += [[label, *(cell[place] for cell in cells)] for place, label in enumerate(labels)]
            table.append(["Rows", *(f"{column.rows:,}" if column else "0" for column in own)])
        return table

    def __str__(self) -> str:
        table = [list(map(printable, row)) for row in self.table()]
        widths = [max(map(len, cells)) for cells in zip(*(row for row in table if len(row) > 1), strict=True)]
        lines = [
            "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip() if cells else f"\n{label}"
            for label, *cells in (table if self.columns else [])
        ]
        return "\n\n".join(filter(None, ["\n".join(lines), printable("\n".join(self.notes))]))

    def to_json(self) -> dict[str, Any]:
        """Scores are not times 100 here. What is unknown or not finite is null."""
        models = []
        for number, name in enumerate(self.models):
            datasets = {dataset: _figures(columns, number) for dataset, columns in self.datasets.items()}
            models.append(
                {"model": name, **_figures(self.columns, number)} | ({"datasets": datasets} if datasets else {})
            )
        return {"models": models, "notes": self.notes}


def compare(evaluated: Sequence[Evaluated], metrics: Sequence[str] = ()) -> Comparison:
    """Each measure covers only the rows that all models have it for. `metrics` are names from `choose_metrics`."""
    rows, by_dataset = pair(evaluated), defaultdict(list)
    for paired in rows:
        by_dataset[str(paired[0].get("dataset"))].append(paired)
    # Some tasks cannot tell one sample's loss from another's.
    as_a_whole = any(
        each.overall.get(LOSS) is not None and not any(_has(LOSS, line) for line in each.lines) for each in evaluated
    )

    def columns(own: Sequence[Paired], dataset: str | None = None) -> list[Column]:
        names = metrics if as_a_whole else (LOSS, TOKEN_ACCURACY, *metrics)
        by_row = [_column(name, usable) for name in names if (usable := shared(name, own))]
        return [*_overall_loss(evaluated, dataset), *by_row] if as_a_whole else by_row

    datasets = {dataset: columns(own, dataset) for dataset, own in by_dataset.items()} if len(by_dataset) > 1 else {}
    models = [each.name for each in evaluated]
    notes = list(_notes(rows, models, metrics if as_a_whole else (LOSS, *metrics)))
    if as_a_whole and len(models) > 1:
        notes.append("The task gives rows no loss of their own, so each model's covers all its rows, with no interval.")
    return Comparison(models, columns(rows), datasets, notes)


def pair(evaluated: Sequence[Evaluated]) -> list[Paired]:
    return list(zip(*(each.lines for each in evaluated), strict=True))


def title_of(name: str) -> str:
    return {LOSS: "Loss", TOKEN_ACCURACY: "Token accuracy"}.get(name) or METRICS[name].title


def formatted(name: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}z.4f}" if name == LOSS else f"{100 * value:{sign}z.2f}"


def shared(name: str, rows: Sequence[Paired]) -> list[Paired]:
    """The rows that every model has the measure for."""
    return [paired for paired in rows if all(_has(name, line) for line in paired)]


def draws_in(rows: Sequence[Paired]) -> list[list[Paired]]:
    return [[rows[number] for number in draw] for draw in draws_of([paired[0] for paired in rows])]


def counts_for(name: str, draws: Sequence[Sequence[Paired]], model: int) -> np.ndarray:
    """[draws, counts], from whose sums `of_sums(name)` gives the measure."""
    own = [[paired[model] for paired in draw] for draw in draws]
    if name not in _PER_LABEL:
        return counts_of(name, own)
    return np.array([[sum(line[key] for line in draw) for key in (_PER_LABEL[name], "labels")] for draw in own], float)


def of_sums(name: str) -> Callable[[Sequence[float]], float]:
    return ratio if name in _PER_LABEL else sums_to_score(name)


def have_same_labels(rows: Sequence[Paired], model: int) -> bool:
    return all(paired[0]["labels"] == paired[model]["labels"] for paired in rows)


def _has(name: str, line: Line) -> bool:
    if name in _PER_LABEL:
        return line.get(_PER_LABEL[name]) is not None and bool(line.get("labels"))
    return is_scored(name, line)


def _overall_loss(evaluated: Sequence[Evaluated], dataset: str | None) -> list[Column]:
    first, *others = (each.overall if dataset is None else each.overall["datasets"][dataset] for each in evaluated)
    if any(each[LOSS] is None for each in (first, *others)):
        return []
    estimates = [Estimate(first[LOSS])]
    for own in others:
        is_comparable = own["eval_labelled_tokens"] == first["eval_labelled_tokens"]
        estimates.append(Estimate(own[LOSS], own[LOSS] - first[LOSS] if is_comparable else None))
    return [Column(LOSS, first["eval_samples"], estimates)]


def _column(name: str, rows: Sequence[Paired]) -> Column:
    score, draws = of_sums(name), draws_in(rows)
    first, *others = (counts_for(name, draws, model) for model in range(len(rows[0])))
    estimates = [Estimate(score(first.sum(0).tolist()))]
    for model, own in enumerate(others, 1):
        value = score(own.sum(0).tolist())
        difference = value - estimates[0].value
        if not math.isfinite(difference) or (name in _PER_LABEL and not have_same_labels(rows, model)):
            estimates.append(Estimate(value))
        elif _are_alike(name, rows, model):
            estimates.append(Estimate(value, difference, (0.0, 0.0)))
        elif name != LOSS and score is ratio and _is_binary(first) and _is_binary(own):
            changes = Counter((own - first)[:, 0].tolist())
            estimates.append(Estimate(value, difference, agresti_min(changes[1], changes[-1], len(own))))
        else:
            is_share = name not in _UNBOUNDED and all(
                0 <= score(each) <= 1 for each in np.vstack([first, own]).tolist()
            )
            estimates.append(Estimate(value, difference, jackknife(first, own, score, 1.0 if is_share else math.inf)))
    return Column(name, len(rows), estimates)


def _is_binary(counts: np.ndarray) -> bool:
    return bool(np.isin(counts[:, 0], (0, 1)).all() and (counts[:, 1] == 1).all())


def _are_alike(name: str, rows: Sequence[Paired], model: int) -> bool:
    """Whether it did just what the first did. Equal scores for other answers could be chance."""
    fields = _PER_LABEL.values() if name in _PER_LABEL else ("answer", "references", name)
    return all(paired[0].get(key) == paired[model].get(key) for paired in rows for key in fields)


def _notes(rows: Sequence[Paired], models: Sequence[str], names: Sequence[str]) -> Iterator[str]:
    for number, model in enumerate(models):
        faults = Counter(fault for paired in rows if (fault := paired[number].get("error")))
        if faults:
            causes = ", ".join(f"{fault}: {count:,}" for fault, count in faults.most_common())
            yield f"{model} has no full result for {faults.total():,} of {len(rows):,} rows ({causes})."
    answered = sum(not all(line.get("error") for line in paired) for paired in rows)
    for name in names:
        measured = sum(any(_has(name, line) for line in paired) for paired in rows)
        if name != LOSS or not measured:  # the loss's skips are named with their causes
            yield from coverage(title_of(name), measured, answered)
        if dropped := measured - len(shared(name, rows)):
            yield f"{title_of(name)} leaves out {dropped:,} of {measured:,} rows for every model, since some lack it."
    for number, model in enumerate(models):
        if not have_same_labels(shared(LOSS, rows), number):
            yield (
                f"{model} has other label counts than {models[0]}, as with another tokenizer or template. "
                "Their losses and token accuracies cannot be compared."
            )


def _figures(columns: Sequence[Column], model: int) -> dict[str, Any]:
    own = {column.name: column.estimates[model] for column in columns}
    figures: dict[str, Any] = {name: each.value if math.isfinite(each.value) else None for name, each in own.items()}
    figures["rows"] = {column.name: column.rows for column in columns}
    if model:
        figures["differences"] = {
            name: {"difference": each.difference, "interval": each.interval and list(each.interval)}
            for name, each in own.items()
        }
    return figures
