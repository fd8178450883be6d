"""A plan in words and tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_patch.config.schema import Config
from megatron_patch.planning.advice import typed_keys
from megatron_patch.planning.choosing import Planner
from megatron_patch.planning.job import Job
from megatron_patch.planning.keys import DEFAULTS, LAYOUT_KEYS
from megatron_patch.planning.memory import GIB, Peak
from megatron_patch.planning.options import Option
from megatron_patch.planning.timing import RANGE
from megatron_patch.planning.workload import LABELLED_SHARE, VISUAL_SHARE, Work

USUAL_STEPS = 1000  #: whose hours are given where the run's length is not known
ESTIMATES = (
    "These are estimates. Times come from the card's data sheet and assumed efficiencies, have never been compared "
    "with a GPU, and leave out the start, evaluations and saves."
)


@dataclass(frozen=True)
class Length:
    """What is left of a run. Without data, only train.steps tells."""

    steps: int | None
    epochs: float = 1

    def saves(self, config: Config, step_seconds: float) -> float:
        """At the most."""
        run = config.run
        if self.steps is None:
            return math.inf
        scheduled = self.epochs if run.save_every == "epoch" else self.steps / (run.save_every or math.inf)
        timed = self.steps * RANGE[1] * step_seconds / (60 * run.save_minutes) if run.save_minutes else 0
        may_be_best = self.steps // run.eval_every if isinstance(run.eval_every, int) and run.eval_every else 0
        return min(self.steps, math.ceil(scheduled or 1) + int(timed) + may_be_best)


def describe_rows(job: Job) -> str:
    config, workload = job.config, job.workload
    mean, dearest = Work.total(workload.rows, len(workload.rows)), job.dearest(config)
    rows = f"A step has {config.train.global_batch_size:,} rows."
    if workload.samples:
        timed = f"Times are for {len(workload.rows)} rows of the data, of {mean.tokens:,.0f} tokens on average."
    elif workload.joins_rows:
        timed = (
            f"Without data, times assume full rows of {mean.tokens:,.0f} tokens, "
            f"{VISUAL_SHARE:.0%} visual and {LABELLED_SHARE:.0%} labelled."
        )
    else:
        timed = "Without data, times assume full rows."
    return f"{rows} {timed} Memory is for the dearest micro-batch that the keys allow ({dearest.tokens:,} tokens)."


def describe_options(planner: Planner, options: Sequence[Option], length: Length) -> list[str]:
    steps = length.steps or USUAL_STEPS
    table = [["", "layout", "GiB", "fits", "seconds a step", "MFU", f"hours for {steps:,} steps"]]
    for number, option in enumerate(options, 1):
        sizes = f"{option.peak.needed / GIB:.1f}", "yes" if option.fits else "NO"
        hours = _ranged(steps * option.step_seconds / 3600)
        times = _ranged(option.step_seconds), f"{mfu(planner, option):.0%}", hours
        table.append([str(number), _brief(option), *sizes, *times])
    replaced = [key for key in planner.free if key in LAYOUT_KEYS and planner.job.config[key] != DEFAULTS[key]]
    keys = [f"{number}: {typed_keys(option, replaced)}" for number, option in enumerate(options, 1)]
    return [*_aligned(table, words=2), "", *keys]


def describe_time(planner: Planner, option: Option, length: Length) -> str:
    steps = length.steps or USUAL_STEPS
    return (
        f"A step takes about {_ranged(option.step_seconds)} seconds, at an MFU of {mfu(planner, option):.0%}, and "
        f"{steps:,} steps {_ranged(steps * option.step_seconds / 3600)} hours."
    )


def memory_by_option(options: Sequence[Option]) -> list[str]:
    table = [["GiB on the fullest rank", *(str(number + 1) for number in range(len(options)))]]
    table += _parts([option.peak for option in options])
    table.append(["recomputed layers a stage", *(str(option.recomputed.decoder) for option in options)])
    table.append(["recomputed tower layers", *(str(option.recomputed.tower) for option in options)])
    return _aligned(table, words=1)


def memory_by_rank(option: Option, parameters: Sequence[int]) -> list[str]:
    """A line for each place in the pipeline."""
    size = option.layout.ranks // option.layout.pipeline
    names = [f"{first}-{first + size - 1}" if size > 1 else str(first) for first in range(0, option.layout.ranks, size)]
    columns = [["ranks", *names], ["parameters", *(f"{count:,}" for count in parameters)]]
    columns += _parts([peak for peak, _ in option.ranks])
    return _aligned([list(line) for line in zip(*columns, strict=True)], words=0)


def mfu(planner: Planner, option: Option) -> float:
    flops = planner.job.workload.step_flops(option.config)
    return flops / (option.step_seconds * planner.ranks * planner.card.tflops * 1e12)


def _parts(peaks: Sequence[Peak]) -> list[list[str]]:
    parts = [peak.parts() | {"total": peak.needed} for peak in peaks]
    return [[name, *(f"{each[name] / GIB:.2f}" for each in parts)] for name in parts[0]]


def _brief(option: Option) -> str:
    layout, rows = option.layout, option.config.train.micro_batch_size
    sizes = {"TP": layout.tensor, "PP": layout.pipeline, "CP": layout.context}
    words = " x ".join([*(f"{kind}{size}" for kind, size in sizes.items() if size > 1), f"DP{layout.data}"])
    experts = f", EP{layout.expert}" if layout.expert > 1 else ""
    joined = f", {rows} row(s) at once" if rows else ""
    return words + experts + joined


def _ranged(value: float) -> str:
    places = min(max(0, 1 - math.floor(math.log10(value))), 3)
    least, most = (f"{value * factor:,.{places}f}" for factor in RANGE)
    return f"{value:,.{places + (0.1 <= value < 100)}f} ({least} to {most})"


def _aligned(table: list[list[str]], words: int) -> list[str]:
    """The first columns hold `words`, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join(cell.ljust(widths[at]) if at < words else cell.rjust(widths[at]) for at, cell in enumerate(line))
        for line in table
    ]
