"""A survey's figures in words and tables, for the terminal and for the page."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatron_patch.config.data import DataConfig
from megatron_patch.data.skips import BAD_TEMPLATE
from megatron_patch.errors import printable
from megatron_patch.inspection.survey import Survey, Tally


@dataclass(frozen=True)
class Table:
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int  #: how many columns hold names; numbers follow

    def __str__(self) -> str:
        lines = [self.head, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [f"{'<' if number < self.names else '>'}{width}" for number, width in enumerate(widths)]
        return "\n".join("  ".join(map(format, line, formats)) for line in lines)


@dataclass(frozen=True)
class Summary:
    scope: str
    tables: list[Table]
    facts: list[tuple[str, str]]
    drops: list[tuple[str, str]]  #: each reason with its count, and the first sample dropped for it

    def __str__(self) -> str:
        facts = [f"{name + ':':<14}{value}" for name, value in self.facts]
        drops = [f"  {reason}: {example}" for reason, example in self.drops]
        return printable("\n\n".join([self.scope, *map(str, self.tables), "\n".join(facts + drops)]))


def summarise(survey: Survey, config: DataConfig) -> Summary:
    total, parts = survey.total, survey.samples.parts
    tokens = sum(total.lengths)
    facts = [("Row length", _spread(total.lengths))]
    if survey.viewer.has_media_tokens:
        media = total.media_tokens
        facts.append(("Media tokens", f"{_spread(media)}; {_share(sum(media), tokens)} of all tokens"))
    facts.append(("Trained", f"{total.trained_tokens:,} of {tokens:,} tokens ({_share(total.trained_tokens, tokens)})"))
    if lines := survey.reductions.lines():
        facts.append(("Images", ". ".join(lines)))
    if total.shrunk:
        facts.append(("Shrunk", f"{_of(total.shrunk, total)} had their media made smaller to fit"))
    if total.split:
        facts.append(("Split", f"{_of(total.split, total)} {survey.viewer.split_samples}"))
    for name, count in sorted(survey.counts.items()):  # the readers' counts have a phrase for a name
        facts.append(("Counted", f"{survey.viewer.counted.get(name, name)}: {count:,}"))
    facts += [("Note", line) for line in survey.remarks.lines("samples")]
    facts.append(("Dropped", f"{_of(total.dropped, total)} at data.seq_length={config.seq_length}"))
    # A small part is looked at more closely than training draws it.
    drawn = sum(parts[name].share * tally.dropped / tally.samples for name, tally in survey.by_part.items())
    if len(parts) > 1 and total.dropped:
        facts.append(("That is", f"{drawn:.1%} of what the blend draws"))
    if survey.drops[BAD_TEMPLATE]:
        facts.append(("Warning", "training does not start with this chat template. Set model.chat_template"))
    elif drawn > config.max_skipped:
        facts.append(("Warning", f"that is more than data.max_skipped={config.max_skipped}, which can stop training"))
    drops = []
    for reason, count in survey.drops.most_common():
        first = survey.first_drops[reason]
        drops.append((f"{reason} ({count:,})", f"{first.label}: {first.drop}"))
    tables = [_part_table(survey)] if len(parts) > 1 else []
    return Summary(_scope(survey), [*tables, _source_table(survey)], facts, drops)


def _scope(survey: Survey) -> str:
    parts, unit = survey.samples.parts.values(), survey.samples.unit
    size, chosen = sum(part.size for part in parts), sum(part.chosen for part in parts)
    if chosen == size:
        return f"Looked at all {size:,} {unit}."
    return f"Looked at {chosen:,} of {size:,} {unit}, chosen at random. The figures are theirs; --all reads every one."


def _part_table(survey: Survey) -> Table:
    parts = survey.samples.parts.items()
    rows = [(name, f"{part.size:,}", f"{part.share:.1%}", f"{part.chosen:,}") for name, part in parts]
    return Table(("Dataset", "Samples", "Share of training", "Looked at"), rows, names=1)


def _source_table(survey: Survey) -> Table:
    rows = []
    for (part, source, modality), tally in sorted(survey.by_source.items()):
        name = f"{part}/{source}" if len(survey.samples.parts) > 1 and not part.startswith(source) else source
        counts = (f"{tally.samples:,}", f"{tally.dropped:,}")
        longest = f"{max(tally.lengths):,}" if tally.lengths else "-"
        rows.append((name, modality, *counts, _mean(tally.lengths), longest, _mean(tally.media_tokens)))
    head = ("Source", "Modality", "Samples", "Dropped", "Mean length", "Longest", "Mean media tokens")
    return Table(head, rows, names=2)


def _spread(values: Sequence[int]) -> str:
    if not values:
        return "none"
    least, median, high, most = np.percentile(values, [0, 50, 95, 100], method="inverted_cdf").astype(int)
    return f"least {least:,}, median {median:,}, 95% up to {high:,}, most {most:,}"


def _mean(values: Sequence[int]) -> str:
    return f"{sum(values) / len(values):,.0f}" if values else "-"


def _share(count: int, total: int) -> str:
    return f"{count / max(total, 1):.1%}"


def _of(count: int, total: Tally) -> str:
    return f"{count:,} of {total.samples:,} samples ({_share(count, total.samples)})"
