"""Signals that ask a run to save and exit."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequest:
    """Notes a stop signal, for the loop to act on between steps."""

    def __init__(self, *numbers: int) -> None:
        self.signal_number = 0
        self.listen_for(*numbers)

    def listen_for(self, *numbers: int) -> None:
        for number in numbers:
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        self.signal_number = number
