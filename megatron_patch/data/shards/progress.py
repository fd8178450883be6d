"""A progress bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from megatron_patch.data.shards.report import ShardReport

_BAR_SECONDS = 0.1
_LOG_SECONDS = 10.0


@contextmanager
def show_progress(report: ShardReport, enabled: bool) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with the share done."""
    console = Console(stderr=True, quiet=not enabled)
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    # No refresh thread, since workers are forked while the bar is up.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Sharding", total=1.0)
    interval = _BAR_SECONDS if console.is_terminal else _LOG_SECONDS
    due = time.monotonic() + interval

    def update(done: float) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        due = time.monotonic() + interval
        text = f"Sharding: {report.written:,} written, {report.rejected:,} rejected"
        if console.is_terminal:
            bar.update(task, description=text, completed=done, refresh=True)
        else:
            console.print(f"{text} ({done:.0%})", highlight=False)

    if console.is_terminal:
        with bar:
            yield update
    else:
        yield update
