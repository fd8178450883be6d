"""What has been fetched of samples in an object store, kept so that no byte is fetched twice.

A sample is read when it is measured, and again when its row is built: later, and often on another rank.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

RECENT_BYTES = 2**26
CARRIED_BYTES = 2**32  #: in one process. Samples beyond that are fetched again
_BYTES_PER_ENTRY = 512


class Head(NamedTuple):
    """A sample's place in its tar, and its first bytes or all of them."""

    start: int
    size: int
    content: bytes = b""


class _Recent:
    """Those that were used last. The very last one stays however large it is."""

    def __init__(self) -> None:
        self._heads: OrderedDict[Hashable, Head] = OrderedDict()
        self._bytes = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def get(self, key: Hashable) -> Head | None:
        return self._heads.get(key)

    def put(self, key: Hashable, head: Head) -> None:
        with self._lock:
            if known := self._heads.pop(key, None):
                self._bytes -= _weight(known)
                head = max(head, known, key=_weight)
            self._heads[key] = head
            self._bytes += _weight(head)
            while self._bytes > RECENT_BYTES and len(self._heads) > 1:
                self._bytes -= _weight(self._heads.popitem(last=False)[1])

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()


def _weight(head: Head) -> int:
    return len(head.content) + _BYTES_PER_ENTRY


recent = _Recent()


class Fetched:
    """Carries a sample's head along with its plan."""

    _carried = 0

    def __init__(self, key: Hashable, head: Head) -> None:
        has_room = Fetched._carried + len(head.content) <= CARRIED_BYTES
        self._key, self._head = key, head if has_room else head._replace(content=b"")
        Fetched._carried += len(self._head.content)

    def __del__(self) -> None:
        type(self)._carried -= len(self._head.content)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetched, (self._key, self._head)  # so that the receiver counts it

    def hand_over(self) -> None:
        """To this process's next read of the sample."""
        recent.put(self._key, self._head)
