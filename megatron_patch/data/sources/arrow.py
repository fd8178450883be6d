"""Rows of an Arrow file or stream, or of a Parquet file's batch, as their author would have written them in JSON."""

import json
import mmap
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import ipc, types

from megatron_patch.data.sources.json_files import parse_row, unique_keys
from megatron_patch.data.sources.row import (
    MAX_ROW_SIZE,
    MAX_ROW_VALUES,
    Row,
    RowError,
    Struct,
    Timestamp,
    row_too_large,
)
from megatron_patch.errors import UserError

BATCH_ROWS = 128
#: What a damaged file raises.
DAMAGE = (pyarrow.ArrowException, OSError, EOFError, ValueError, TypeError, LookupError, OverflowError, RecursionError)
_UNVIEWED = {pyarrow.string_view(): pyarrow.large_string(), pyarrow.binary_view(): pyarrow.large_binary()}


def arrow_rows(path: Path) -> Iterator[Row]:
    """A file may be one batch, so it is mapped, and the pages that were read are given back."""
    try:
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        start = 0.0
        for batch, end in _batches(pyarrow.py_buffer(mapped)):
            for number, row in enumerate(batch_rows(batch), 1):
                yield row._replace(progress=start + (end - start) * number / len(batch))
                if number % BATCH_ROWS == 1:
                    mapped.madvise(mmap.MADV_DONTNEED)
            start = end
    except DAMAGE as error:
        raise UserError(f"Cannot read {path} as Arrow: {error}. Check that the file is whole.") from None


def _batches(data: pyarrow.Buffer) -> Iterator[tuple[pyarrow.RecordBatch, float]]:
    """Each with the share of the file that has been read at its end."""
    if data[:6] != b"ARROW1":
        stream = pyarrow.BufferReader(data)
        yield from ((batch, stream.tell() / len(data)) for batch in ipc.open_stream(stream))
    elif count := (file := ipc.open_file(data)).num_record_batches:
        # `count_rows` would bring in pages of every batch. All but the last are usually of one length.
        done, total = 0, len(file.get_batch(0)) * (count - 1) + len(file.get_batch(count - 1))
        for batch in map(file.get_batch, range(count)):
            done += len(batch)
            yield batch, done / max(total, done, 1)


def batch_rows(batch: pyarrow.RecordBatch) -> Iterator[Row]:
    batch.validate()
    features = _features((batch.schema.metadata or {}).get(b"huggingface", b"{}"))
    return (row for at in range(0, len(batch), BATCH_ROWS) for row in _rows(batch.slice(at, BATCH_ROWS), features))


@lru_cache(1)
def _features(described: bytes) -> Any:
    return _child(_child(json.loads(described), "info"), "features")


def _child(feature: Any, name: str) -> Any:
    """Passes through lists, since a Sequence of objects is stored as an object of lists."""
    child = feature.get(name) if isinstance(feature, dict) else None
    while child and (isinstance(child, list) or _child(child, "_type") in ("List", "LargeList", "Sequence")):
        child = child[0] if isinstance(child, list) else child["feature"]
    return child


def _rows(batch: pyarrow.RecordBatch, features: Any) -> Iterator[Row]:
    """A batch that is too large or holds a bad value is read again row by row."""
    reader, names = _Reader(), batch.schema.names
    try:
        columns = [reader.values(batch.column(index), _child(features, name)) for index, name in enumerate(names)]
        rows = [unique_keys(list(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]
    except RowError as error:
        singles = (row for index in range(len(batch)) for row in _rows(batch.slice(index, 1), features))
        return singles if len(batch) > 1 else iter([Row(error.with_traceback(None), 0, 0.0)])
    return (Row(row, reader.size // len(rows), 0.0) for row in rows)


class _Reader:
    size = count = 0  #: of the bytes and values so far, which are judged before Python holds them

    def values(self, array: pyarrow.Array, feature: Any) -> list[Any]:
        kind = array.type
        # A full check of a list reads the whole batch, but only that finds a list view's bad offsets.
        array.validate(full=hasattr(array, "sizes") or not (kind.num_fields or types.is_dictionary(kind)))
        if isinstance(array, pyarrow.ExtensionArray):
            return self.values(array.storage, {"_type": "Json"} if isinstance(kind, pyarrow.JsonType) else feature)
        if types.is_dictionary(kind):
            places = array.indices.to_pylist()
            return [None if at is None else self.values(array.dictionary.slice(at, 1), feature)[0] for at in places]
        if types.is_map(kind):
            entry = pyarrow.struct({"key": kind.key_type, "value": kind.item_type})
            maps = self.values(array.view(pyarrow.list_(entry)), None)
            return [
                m if m is None else unique_keys([(str(each["key"]), each.get("value")) for each in m]) for m in maps
            ]
        if types.is_struct(kind):
            # Objects are padded with null for each other's keys. But a key that is always null was written so.
            objects: list[Any] = [Struct() if valid else None for valid in array.is_valid().to_pylist()]
            for field, child in zip(kind, array.flatten(), strict=True):
                for each, value in zip(objects, self.values(child, _child(feature, field.name)), strict=True):
                    if each is not None and (value is not None or types.is_null(field.type)):
                        each[field.name] = value
            return objects
        if hasattr(array, "value_lengths"):
            lengths = array.value_lengths().to_pylist()
            self._spend(0, sum(abs(length or 0) for length in lengths))
            items = iter(self.values(array.flatten(), feature))
            return [None if length is None else list(islice(items, length)) for length in lengths]
        return self._plain(array.cast(_UNVIEWED[kind]) if kind in _UNVIEWED else array, feature)

    def _plain(self, array: pyarrow.Array, feature: Any) -> list[Any]:
        self._spend(array.nbytes, 0)
        kind, described = array.type, _child(feature, "_type")
        if kind == pyarrow.float32():  # simply widened, the answer 0.1 would be spelt 0.10000000149011612
            array = array.cast(pyarrow.string()).cast(pyarrow.float64())
        elif types.is_temporal(kind) and not types.is_interval(kind):  # Python has no type for pandas' nanoseconds
            array = array.cast(pyarrow.string())
        values = array.to_pylist()
        if types.is_timestamp(kind):
            return [value and Timestamp(value) for value in values]
        if described == "ClassLabel" and types.is_integer(kind):
            names = feature.get("names") or ()
            return [names[value] if value is not None and 0 <= value < len(names) else None for value in values]
        if described == "Json":
            remedy = "Correct the value in its JSON column."
            return [parse_row(value, remedy) if isinstance(value, str) else value for value in values]
        return values

    def _spend(self, size: int, count: int) -> None:
        self.size, self.count = self.size + size, self.count + count
        if self.size > MAX_ROW_SIZE or self.count > MAX_ROW_VALUES:
            raise row_too_large()
