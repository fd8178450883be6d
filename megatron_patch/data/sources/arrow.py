"""Rows of an Arrow IPC file or stream, such as `save_to_disk` writes."""

import mmap
import struct
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path

import pyarrow
from pyarrow import ipc

from megatron_patch.data.sources import batches
from megatron_patch.data.sources.row import Row
from megatron_patch.errors import UserError


def arrow_rows(path: Path) -> Iterator[Row]:
    """A file may be one batch, so it is mapped, and the pages that were read are given back."""
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = 0
        for message, end, load in _messages(pyarrow.py_buffer(mapped)):
            count, inflated = _sizes(message)
            fits = inflated <= max(batches.MAX_INFLATED, batches.USUAL_RATIO * message.body.size)
            if message.type == "dictionary":  # loaded with a batch
                if not fits:
                    raise UserError(f"{path}: {batches.packed_too_large()}")
                continue
            rows = batches.batch_rows(load()) if fits else repeat(Row(batches.packed_too_large(), 0, 0.0), count)
            for number, row in enumerate(rows, 1):
                yield row._replace(progress=(start + (end - start) * number / count) / len(mapped))
                if number % batches.BATCH_ROWS == 1:
                    mapped.madvise(mmap.MADV_DONTNEED)
            start = end
    except (*batches.DAMAGE, struct.error) as error:
        raise UserError(f"Cannot read {path} as Arrow: {error}. Check that the file is whole.") from None


def _messages(data: pyarrow.Buffer) -> Iterator[tuple[ipc.Message, int, Callable[[], pyarrow.RecordBatch]]]:
    """Each one still packed, with the place where it ends and a function that unpacks its batch."""
    source = pyarrow.BufferReader(data)
    if data[:6] == b"ARROW1":
        reader, footer = ipc.open_file(data), data[-10 - _number(data, "i", -10) :]
        for field in (2, 3):  # the places of the dictionaries, and of the batches
            for index, at in enumerate(_entries(footer, _follow(footer, _number(footer, "I", 0), field), 24)):
                source.seek(_number(footer, "q", at))
                yield ipc.read_message(source), source.tell(), partial(reader.get_batch, index)
        return
    reader, unread = ipc.open_stream(source), source.tell()

    def load() -> pyarrow.RecordBatch:
        source.seek(unread)
        return reader.read_next_batch()

    for message in ipc.MessageReader.open_stream(source):
        yield message, source.tell(), load
        unread = unread if message.type == "dictionary" else source.tell()


def _sizes(message: ipc.Message) -> tuple[int, int]:
    """A batch's rows, and the bytes that unpacking takes. pyarrow shows neither, so see Arrow's Message.fbs."""
    data, body = message.metadata, message.body
    header = _follow(data, _number(data, "I", 0), 2)
    batch = _follow(data, header, 1) if message.type == "dictionary" else header
    nodes, buffers, is_compressed = (_follow(data, batch, field) for field in (1, 2, 3))
    starts = (_number(data, "q", at) for at in _entries(data, buffers, 16) if _number(data, "q", at + 8))
    return _number(data, "q", nodes + 4), sum(abs(_number(body, "q", at)) for at in starts) if is_compressed else 0


def _number(data: pyarrow.Buffer, form: str, at: int) -> int:
    return struct.unpack_from(f"<{form}", data, at)[0]


def _follow(data: pyarrow.Buffer, table: int, field: int) -> int:
    """The place that a field of a FlatBuffers table points to, or 0."""
    slots = table - _number(data, "i", table)
    offset = _number(data, "H", slots + 4 + 2 * field) if 4 + 2 * field < _number(data, "H", slots) else 0
    return offset and table + offset + _number(data, "I", table + offset)


def _entries(data: pyarrow.Buffer, vector: int, size: int) -> range:
    return range(vector + 4, vector + 4 + size * _number(data, "I", vector), size) if vector else range(0)
