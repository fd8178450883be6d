"""Counts that Energon's workers add to and the trainer reads."""

import json
import multiprocessing
from collections import Counter
from collections.abc import Mapping
from typing import Any

_CAPACITY = 2**16  # bytes of JSON; the names come from our source, and are a few dozen


class SharedCounts:
    """Make it before the workers are forked."""

    def __init__(self) -> None:
        self._json: Any = multiprocessing.get_context("fork").Array("c", _CAPACITY)

    def read(self) -> Counter[str]:
        return Counter(json.loads(self._json.value or b"{}"))

    def add(self, counts: Mapping[str, int]) -> None:
        if counts:
            with self._json.get_lock():
                self._json.value = json.dumps(self.read() + Counter(counts)).encode()
