"""Progress of long work: a bar on a terminal, and in a log a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_BAR_SECONDS = 0.1
_LOG_SECONDS = 10.0


@contextmanager
def show_progress(describe: Callable[[], str], enabled: bool = True) -> Iterator[Callable[[float | None], None]]:
    """Yields a function to call with the share done, or None if that is not known."""
    console = Console(stderr=True, quiet=not enabled)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    # No refresh thread, since workers are forked while the bar is up.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    task = bar.add_task(describe(), total=None)
    interval = _BAR_SECONDS if console.is_terminal else _LOG_SECONDS
    due = time.monotonic() + interval

    def update(done: float | None) -> None:
        nonlocal due
        if time.monotonic() < due:
            return
        due = time.monotonic() + interval
        if console.is_terminal:
            bar.update(task, description=describe(), completed=done, total=None if done is None else 1, refresh=True)
        else:
            console.out(describe() + ("" if done is None else f" ({done:.0%})"), highlight=False)

    with bar:
        yield update
