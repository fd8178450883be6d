"""What a run says, on the terminal and in train.log."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

LOG = "train.log"


class RunLog(logging.Handler):
    """Takes the package's messages on one rank. They wait in memory until the start is accepted."""

    def __init__(self) -> None:
        super().__init__()
        self._path: Path | None = None
        self._waiting: list[str] = []
        self._line_is_open = False

    @contextlib.contextmanager
    def listening(self) -> Iterator["RunLog"]:
        logger = logging.getLogger("megatron_patch")
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(self)
        try:
            yield self
        finally:
            self._end_line()
            logger.removeHandler(self)

    def open(self, run_dir: Path) -> None:
        self._path = run_dir / LOG
        self._flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._end_line()
        print(record.getMessage(), file=sys.stderr if record.levelno > logging.INFO else sys.stdout, flush=True)
        self.record(record.getMessage())

    def show(self, progress: str) -> None:
        """In place of the last such line, on a terminal."""
        print(f"\r{progress}\x1b[K", end="", flush=True)
        self._line_is_open = True

    def record(self, message: str) -> None:
        """In the file alone."""
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        self._waiting += [f"{now}  {line}\n" for line in message.splitlines()]
        self._flush()

    def _flush(self) -> None:
        if self._path and self._waiting:
            lines, self._waiting = self._waiting, []
            # A full disk is reported where it costs something: at the metrics, or at a save.
            with contextlib.suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write("".join(lines))

    def _end_line(self) -> None:
        if self._line_is_open:
            print(flush=True)
        self._line_is_open = False
