"""Paths in an object store. Every request outlasts an outage, and fetches little more than was asked for."""

import errno
import io
import logging
import re
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import multistorageclient as msc
from multistorageclient.types import ObjectMetadata, Range, RetryableError

from megatron_patch.data.energon.internals import EPath
from megatron_patch.data.waiting import REQUEST_THREAD, OutageError, StorageError, patiently

SMALL_READ = 2048  #: bytes: a tar's headers for one file, or a plain header and a short text
_LARGEST_READ_AHEAD = 2**23
_JUMP = 2**13  # bytes passed over, from which a reader no longer counts as reading on
_REMEMBERED_SECONDS = 30
_STATUS = re.compile(r"status_code: (\d{3})")  # as the client words it for each provider
_NETWORK_ERRORS = (ConnectionError, TimeoutError, socket.gaierror, ssl.SSLEOFError)
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_CHECK_PROFILE = "Check the profile in the Multi-Storage Client's configuration (MSC_CONFIG)"

#: By profile, when and how the last wait failed. The jobs that are queued behind it must not each wait as long again.
_given_up: dict[str, tuple[float, str]] = {}

# It logs each failed attempt, which we report ourselves.
logging.getLogger("multistorageclient.retry").addFilter(lambda record: record.threadName != REQUEST_THREAD)


def open_address(address: str) -> EPath:
    """From `msc://PROFILE/PATH`."""
    try:
        path = through_store(EPath(address))
    except Exception as error:  # each provider has its own types
        missing = next((each.name for each in _causes(error) if isinstance(each, ModuleNotFoundError)), None)
        if missing is None:
            raise StorageError(f"Cannot open {address}: {error}. {_CHECK_PROFILE}.") from None
        remedy = "pip install boto3, or the extra megatron-patch[s3]" if missing.startswith("boto") else "Install it"
        raise StorageError(f"Cannot open {address}: its store needs the package {missing}. {remedy}.") from None
    _given_up.pop(path.profile, None)
    return path


def through_store(path: EPath) -> EPath:
    """The same path. If it lies in an object store, it and all paths made from it are read through a `Store`."""
    if path.is_local():
        return path
    path = EPath(path)
    path.fs = Store(path.profile)
    return path


def in_store(path: EPath) -> bool:
    return isinstance(path.fs, Store)


def read_range(path: EPath, start: int, size: int) -> bytes:
    """Of a path in a store. It is shorter where the object ends."""
    return path.fs.read_range(str(path.internal_path), start, size)


class Store:
    """What an EPath asks of its client in order to read. Raises FileNotFoundError or StorageError."""

    def __init__(self, profile: str) -> None:
        self._profile = profile

    def get_posix_path(self, path: str) -> None:
        return None

    def info(self, path: str) -> ObjectMetadata:
        return self._ask(path, lambda client: client.info(path))

    def is_file(self, path: str) -> bool:
        return self._ask(path, lambda client: client.is_file(path))

    def list_recursive(self, path: str) -> list[ObjectMetadata]:
        return self._ask(path, lambda client: list(client.list_recursive(path)))

    def open(self, path: str, mode: str, prefetch_file: bool) -> io.IOBase:
        assert mode == "rb", mode
        if prefetch_file:
            return io.BytesIO(self._ask(path, lambda client: client.read(path)))
        return RemoteFile(partial(self.read_range, path), self.info(path).content_length)

    def read_range(self, path: str, start: int, size: int) -> bytes:
        def read(client: Any) -> bytes:
            try:
                return bytes(client.read(path, Range(start, size)))
            except Exception as error:
                if _status(error) == 416:  # it starts beyond the end
                    return b""
                raise

        return self._ask(path, read) if size > 0 else b""

    def _ask[T](self, path: str, request: Callable[[Any], T]) -> T:
        place = f"msc://{self._profile}{path}"
        if (failed := _given_up.get(self._profile)) and time.monotonic() < failed[0] + _REMEMBERED_SECONDS:
            raise OutageError(failed[1])
        try:
            # Looked up each time: a forked worker gets a client of its own, and so shares no connection.
            return patiently(lambda: request(msc.resolve_storage_client(f"msc://{self._profile}")[0]), place, _outage)
        except OutageError as error:
            _given_up[self._profile] = time.monotonic(), str(error)
            raise
        except (FileNotFoundError, StorageError, MemoryError):
            raise
        except PermissionError:
            raise StorageError(
                f"Access to {place} was denied. {_CHECK_PROFILE}: its credentials must read and list the dataset."
            ) from None
        except Exception as error:  # each provider has its own types
            raise StorageError(f"Cannot read {place}: {str(error).rstrip('.')}. {_CHECK_PROFILE}.") from None


def _outage(error: BaseException) -> str | None:
    """The cause, if asking again may help. The client itself takes a refused connection or a 500 for final."""
    if isinstance(error, FileNotFoundError | PermissionError):
        return None
    if status := _status(error):
        return f"status {status}" if status in (408, 429) or (status >= 500 and status != 501) else None
    for cause in _causes(error):
        if isinstance(cause, _NETWORK_ERRORS) or (isinstance(cause, OSError) and cause.errno in _NO_ROUTE):
            return cause.strerror or str(cause)
    # boto3 drops the cause when it raises during another error, as when a name is no file and may be a folder.
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    if kinds & {"ConnectionError", "HTTPClientError"} and "CERTIFICATE_VERIFY_FAILED" not in str(error):
        return "the connection failed"
    return "the answer broke off" if isinstance(error, RetryableError) else None


def _status(error: BaseException) -> int | None:
    return int(found[1]) if (found := _STATUS.search(str(error))) else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = []
    while error is not None and error not in seen:
        yield error
        seen.append(error)
        error = error.__cause__ or error.__context__


class RemoteFile(io.RawIOBase):
    """Reads further ahead the longer it is read straight on, so a walk through a tar's headers skips large files."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._position = self._read_to = self._read_on = 0
        self._start, self._buffer = 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._size if size < 0 else min(self._position + size, self._size)
        if end <= start:
            return b""
        self._read_on = self._read_on + end - self._read_to if 0 <= start - self._read_to < _JUMP else 0
        content = self._read(start, end)
        self._position = self._read_to = start + len(content)
        return content

    def _read(self, start: int, end: int) -> bytes:
        if not self._start <= start <= end <= self._start + len(self._buffer):
            kept = self._buffer[start - self._start :] if start >= self._start else b""
            ahead = min(max(SMALL_READ, self._read_on // 2), _LARGEST_READ_AHEAD)
            first = start + len(kept)
            last = min(max(end, first + ahead), self._size)
            self._start, self._buffer = start, kept + self._fetch(first, last - first)
        return self._buffer[start - self._start : end - self._start]
