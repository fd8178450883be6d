"""Runs contenders in turn, and prints their medians, spread, ratios and distance to the floor."""

import os
import platform
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Timing:
    seconds: tuple[float, ...]  #: of each run

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """From the fastest run to the slowest, as a share of the median."""
        return (max(self.seconds) - min(self.seconds)) / self.median


def cpu_seconds() -> float:
    """A clock: the CPU time of this process, and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def run_in_turn(
    contenders: Mapping[str, Callable[[], object]],
    runs: int,
    *,
    clock: Callable[[], float] = time.perf_counter,
    warm_ups: int = 1,
) -> dict[str, Timing]:
    """Each round runs every contender once, so a change in the machine's load falls on all of them.

    On a GPU, give a clock that synchronises first.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_ups + runs):
        for name, contender in contenders.items():
            start = clock()
            contender()
            seconds[name].append(clock() - start)
    return {name: Timing(tuple(values[warm_ups:])) for name, values in seconds.items()}


def print_comparison(
    title: str, timings: Mapping[str, Timing], *, peer: str, floor: str | None = None, work: float, unit: str
) -> None:
    """`peer` and `floor` name two of the timings. A rate is `work` over the median, and `unit` is its heading."""
    width = max(map(len, timings))
    print(f"\n{title}")
    print(f"  {'':{width}}  {'median s':>9}  {'spread':>6}  {unit}  speed / peer's" + "  time / floor's" * bool(floor))
    for name, timing in timings.items():
        line = f"  {name:{width}}  {timing.median:9.3f}  {timing.spread:6.0%}  {work / timing.median:{len(unit)},.1f}"
        line += f"  {timings[peer].median / timing.median:13.2f}x"
        print(line + (f"  {timing.median / timings[floor].median:13.2f}x" if floor else ""), flush=True)


def describe_machine() -> str:
    """What a figure should be quoted with. The load shows whether anything else was running."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
    allocator = os.environ.get("LD_PRELOAD") or " ".join(platform.libc_ver()) + " malloc"
    settings = [f"{key}={value}" for key, value in os.environ.items() if key.startswith(("MALLOC_", "GLIBC_TUNABLES"))]
    cores = len(os.sched_getaffinity(0))
    return ", ".join([processor, f"{cores} cores", f"load {os.getloadavg()[0]:.1f}", allocator, *settings])
