"""Signals that ask a run to save and exit."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequest:
    """Notes a stop signal, for the loop to act on between steps."""

    def __init__(self) -> None:
        self.signal_number = 0
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self.signal_number = number
