"""Waits out an outage of the data's storage: for how long, what the console hears of it, and what cuts it short."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar

from megatron_patch.errors import UserError

logger = logging.getLogger(__name__)

REQUEST_THREAD = "storage-request"
_POLL_SECONDS = 0.5
_SILENT_SECONDS = 5.0  # that a request may take before the console hears of it
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 8.0

_patience_seconds = 600.0
_gives_up: ContextVar[tuple[Callable[[], object], ...]] = ContextVar("gives_up", default=())


class StorageError(UserError):
    """The storage failed or refused. That says nothing about the data, so it is never a skip or damage."""


class OutageError(StorageError):
    """It lasted longer than we waited."""


def fit_waiting_into(timeout_seconds: float) -> None:
    """For this process and its later forks. A step can wait twice, to plan and to decode, and must fail before that."""
    global _patience_seconds
    _patience_seconds = timeout_seconds / 3


@contextmanager
def giving_up_when(condition: Callable[[], object]) -> Iterator[None]:
    """Inside the block, this thread stops waiting once `condition` holds. Requests that are answered go on."""
    before = _gives_up.set((*_gives_up.get(), condition))
    try:
        yield
    finally:
        _gives_up.reset(before)


def patiently[T](request: Callable[[], T], place: str, outage_in: Callable[[BaseException], str | None]) -> T:
    """Repeats `request` as long as `outage_in` finds a cause in its error. Any other error passes."""
    waiting = _Waiting(place)
    while True:
        attempt = _in_background(request)
        while wait([attempt], _POLL_SECONDS).not_done:
            waiting.check()
        error = attempt.exception()
        if error is None or (cause := outage_in(error)) is None:
            waiting.end()
            return attempt.result()
        waiting.pause(cause)


def _in_background[T](request: Callable[[], T]) -> Future[T]:
    """A client's own timeouts and retries can take many minutes. Unlike a pool's, this thread can be left behind."""
    attempt: Future[T] = Future()

    def run() -> None:
        try:
            attempt.set_result(request())
        except BaseException as error:
            attempt.set_exception(error)

    threading.Thread(target=run, name=REQUEST_THREAD, daemon=True).start()
    return attempt


class _Waiting:
    def __init__(self, place: str) -> None:
        self._place, self._started, self._pause = place, time.monotonic(), _FIRST_PAUSE
        self._cause: str | None = None
        self._announced = False

    def check(self) -> None:
        waited, cause = time.monotonic() - self._started, self._cause or "no answer"
        if waited >= _patience_seconds:
            raise OutageError(
                f"{self._place} could not be read for {_patience_seconds:g} seconds ({cause}). Check the store and the "
                "network, and run the command again. A run waits for a third of runtime.timeout_minutes."
            )
        if self._cause is None and waited < _SILENT_SECONDS:
            return
        if any(condition() for condition in _gives_up.get()):
            raise OutageError(f"Stopped while waiting for {self._place} ({cause}).")
        if not self._announced:
            self._announced = True
            logger.warning("Waiting for %s (%s), for up to %g seconds.", self._place, cause, _patience_seconds)

    def pause(self, cause: str) -> None:
        self._cause = cause
        until = time.monotonic() + self._pause * random.SystemRandom().uniform(0.5, 1)  # so that ranks spread out
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self.check()
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
            self.check()

    def end(self) -> None:
        if self._announced:
            logger.warning("%s answered after %.0f seconds.", self._place, time.monotonic() - self._started)
