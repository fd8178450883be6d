"""Several models on the same rows: their scores, and each one's difference from the first."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from megatron_patch.errors import printable
from megatron_patch.evaluation.intervals import Interval, agresti_min, jackknife
from megatron_patch.inference.metrics import ratio
from megatron_patch.inference.scoring import corpus_of
from megatron_patch.registry import METRICS

LOSS, TOKEN_ACCURACY = "eval_loss", "eval_token_accuracy"
_PER_LABEL = {LOSS: "loss", TOKEN_ACCURACY: "correct"}

type Line = dict[str, Any]
type Row = list[Line]  #: one model's lines about one row, such as one for each of its captions
type Paired = list[Row]  #: a row as each model saw it; empty for a model that lacks it


@dataclass(frozen=True)
class Evaluated:
    """A line names its `dataset`, `source` and `row`. It may have a summed `loss` with `labels` and `correct`, and the
    fields of `generate --data`. Lines with the same `captioned`, any text, are about one picture: they pool their
    references as in `generate`, and count as one draw in an interval.
    """

    name: str
    lines: Sequence[Line]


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
    rows, names, models = pair(evaluated), (LOSS, TOKEN_ACCURACY, *metrics), [each.name for each in evaluated]
    by_dataset = defaultdict(list)
    for paired in rows:
        by_dataset[str(_any_line(paired).get("dataset"))].append(paired)
    datasets = {dataset: _columns(own, names) for dataset, own in by_dataset.items()} if len(by_dataset) > 1 else {}
    return Comparison(models, _columns(rows, names), datasets, list(_notes(rows, models, metrics)))


def pair(evaluated: Sequence[Evaluated]) -> list[Paired]:
    rows: dict[Hashable, Paired] = defaultdict(lambda: [[] for _ in evaluated])
    for number, model in enumerate(evaluated):
        for line in model.lines:
            place = line.get("id") if line.get("row") is None else line["row"]
            rows[line.get("dataset"), line.get("source"), place][number].append(line)
    return list(rows.values())


def title_of(name: str) -> str:
    return {LOSS: "Loss", TOKEN_ACCURACY: "Token accuracy"}.get(name) or METRICS[name].title


def formatted(name: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}z.4f}" if name == LOSS else f"{100 * value:{sign}z.2f}"


def lines_with(name: str, row: Row) -> Row:
    """Those that the measure can be taken from."""
    needed = _PER_LABEL.get(name) or ("references" if corpus_of(name) else name)
    return [line for line in row if line.get(needed) is not None and (name not in _PER_LABEL or line.get("labels"))]


def shared(name: str, rows: Sequence[Paired]) -> list[Paired]:
    """The rows that every model has the measure for, with only the lines that have it."""
    usable = ([lines_with(name, row) for row in paired] for paired in rows)
    # A loss over some of a row's captions is not a loss over the same text.
    return [own for own in usable if all(own) and (name not in _PER_LABEL or len(set(map(len, own))) == 1)]


def draws_of(rows: Sequence[Paired]) -> list[list[Paired]]:
    """The rows about one captioned picture together, and any other row alone."""
    draws = defaultdict(list)
    for number, paired in enumerate(rows):
        picture = next((line["captioned"] for line in paired[0] if line.get("captioned")), number)
        draws[paired[0][0].get("dataset"), picture].append(paired)
    return list(draws.values())


def counts_of(name: str, draws: Sequence[Sequence[Paired]], model: int) -> np.ndarray:
    """[draws, counts], whose sums give the measure."""
    own = [[paired[model] for paired in draw] for draw in draws]
    if field := _PER_LABEL.get(name):
        counts = [[sum(line[key] for row in rows for line in row) for key in (field, "labels")] for rows in own]
    elif corpus := corpus_of(name):
        references = [[text for row in rows for text in _references(row)] for rows in own]
        counts = corpus.counts([rows[0][0]["answer"] for rows in own], references)
    else:
        counts = [[sum(fmean(line[name] for line in row) for row in rows), len(rows)] for rows in own]
    return np.array(counts, float)


def sums_to_score(name: str) -> Callable[[Sequence[float]], float]:
    return corpus.of_sums if name not in _PER_LABEL and (corpus := corpus_of(name)) else ratio


def have_same_labels(rows: Sequence[Paired], model: int) -> bool:
    return all(_labels(paired[0]) == _labels(paired[model]) for paired in rows)


def _columns(rows: Sequence[Paired], names: Sequence[str]) -> list[Column]:
    return [_column(name, own) for name in names if (own := shared(name, rows))]


def _column(name: str, rows: Sequence[Paired]) -> Column:
    of_sums, draws = sums_to_score(name), draws_of(rows)
    first, *others = (counts_of(name, draws, model) for model in range(len(rows[0])))
    estimates = [Estimate(of_sums(first.sum(0).tolist()))]
    for model, own in enumerate(others, 1):
        value = of_sums(own.sum(0).tolist())
        difference = value - estimates[0].value
        if not math.isfinite(difference) or (name in _PER_LABEL and not have_same_labels(rows, model)):
            estimates.append(Estimate(value))
        elif _are_alike(name, rows, model):
            estimates.append(Estimate(value, difference, (0.0, 0.0)))
        elif name != LOSS and of_sums is ratio and _is_binary(first) and _is_binary(own):
            changes = Counter((own - first)[:, 0].tolist())
            estimates.append(Estimate(value, difference, agresti_min(changes[1], changes[-1], len(own))))
        else:
            estimates.append(Estimate(value, difference, jackknife(first, own, of_sums)))
    return Column(name, len(rows), estimates)


def _is_binary(counts: np.ndarray) -> bool:
    return bool(np.isin(counts[:, 0], (0, 1)).all() and (counts[:, 1] == 1).all())


def _are_alike(name: str, rows: Sequence[Paired], model: int) -> bool:
    """Whether it did just what the first did. Equal scores for other answers could be chance."""
    fields = _PER_LABEL.values() if name in _PER_LABEL else ("answer", "references", name)
    first, own = (
        [line.get(field) for paired in rows for line in paired[each] for field in fields] for each in (0, model)
    )
    return first == own


def _labels(row: Row) -> int:
    return sum(line["labels"] for line in row)


def _references(row: Row) -> list[str]:
    """Once, if each of the row's lines repeats them."""
    return [text for texts in dict.fromkeys(tuple(line["references"]) for line in row) for text in texts]


def _any_line(paired: Paired) -> Line:
    return next(line for row in paired for line in row)


def _notes(rows: Sequence[Paired], models: Sequence[str], metrics: Sequence[str]) -> Iterator[str]:
    for number, model in enumerate(models):
        faults = Counter(fault for paired in rows if (fault := _fault(paired[number])))
        if faults:
            causes = ", ".join(f"{fault}: {count:,}" for fault, count in faults.most_common())
            yield f"{model} has no full result for {faults.total():,} of {len(rows):,} rows ({causes})."
    for name in (LOSS, *metrics):
        measured = sum(any(lines_with(name, row) for row in paired) for paired in rows)
        if not measured:
            yield f"{title_of(name)} applies to none of the rows."
        elif dropped := measured - len(shared(name, rows)):
            yield f"{title_of(name)} leaves out {dropped:,} of {measured:,} rows for every model, since some lack it."
    for number, model in enumerate(models):
        if not have_same_labels(shared(LOSS, rows), number):
            yield (
                f"{model} has other label counts than {models[0]}, as with another tokenizer or template. "
                "Their losses and token accuracies cannot be compared."
            )


def _fault(row: Row) -> str | None:
    return next((line["error"] for line in row if line.get("error")), None) if row else "missing"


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
