"""Signals as an exception, so that a command removes its unfinished outputs before it ends."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_CPU_SECONDS_UNTIL_RETRY = 0.002


@contextmanager
def exit_on(*numbers: int) -> Iterator[None]:
    """With 128 plus the signal. A forked process inherits this until it sets its own handlers."""
    if threading.current_thread() is not threading.main_thread():  # only that one may set a handler
        yield
        return
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        # Python drops an exception that is raised in a finalizer or a fork's hook, so the exit is tried again.
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_UNTIL_RETRY)
        in_hook = frame is not None and frame.f_globals.get("__name__") == "logging"  # where a fork's signal lands
        cleaning = isinstance(sys.exception(), SystemExit | KeyboardInterrupt)
        if not (in_hook or cleaning):
            sys.exit(128 + received[0])

    with ExitStack() as cleanup:
        for number in (signal.SIGVTALRM, *numbers):
            cleanup.callback(signal.signal, number, signal.signal(number, stop))
        cleanup.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        try:
            yield
        except Exception:
            if received:  # compiled code may have turned the exit into an error of its own
                sys.exit(128 + received[0])
            raise
