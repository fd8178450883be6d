"""SIGTERM as an exception, so that a command removes its unfinished outputs as it does on Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STATUS = 128 + signal.SIGTERM


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """A forked rank inherits the handler, and unwinds in the same way until it sets its own."""
    if threading.current_thread() is not threading.main_thread():  # only that one may set a handler
        yield
        return
    stopped = False

    def stop(*_: object) -> None:
        nonlocal stopped
        stopped = True
        if not isinstance(sys.exception(), SystemExit | KeyboardInterrupt):  # a second signal lets the cleaning end
            sys.exit(STATUS)

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except Exception:
        if stopped:  # compiled code may have turned the exit into an error of its own
            sys.exit(STATUS)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
