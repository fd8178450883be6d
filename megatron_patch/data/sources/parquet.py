"""Rows of a Parquet file, whose media may be embedded as Hugging Face datasets embed them."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from megatron_patch.data.sources.row import MAX_ROW_SIZE, MAX_ROW_VALUES, Row, row_too_large
from megatron_patch.errors import UserError

type Meanings = dict[str, Callable[[Any], Any]]  #: by column, from a stored value to the one that its author meant


def parquet_rows(path: Path) -> Iterator[Row]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            meanings = _meanings(file.schema_arrow)
            contents = (row for group in range(file.num_row_groups) for row in _group_rows(file, group, meanings))
            total = file.metadata.num_rows
            for number, row in enumerate(contents, 1):
                yield row._replace(progress=number / total)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}. Check that the file is whole.") from None


def _group_rows(file: pyarrow.parquet.ParquetFile, group: int, meanings: Meanings) -> Iterator[Row]:
    sizes = file.metadata.row_group(group)
    count = max(sizes.num_rows, 1)
    row_bytes = sizes.total_byte_size // count + 1
    row_values = sum(sizes.column(column).num_values for column in range(sizes.num_columns)) // count
    if row_bytes > MAX_ROW_SIZE or row_values > MAX_ROW_VALUES:  # known from the footer, so nothing is inflated
        yield from (Row(row_too_large(), 0, 0.0) for _ in range(sizes.num_rows))
        return
    # One at a time, since a large value that repeats is stored once and the footer does not show its real cost.
    for row in file.iter_batches(1, row_groups=[group], use_threads=False):
        size = row.get_total_buffer_size()
        yield Row(row_too_large(), 0, 0.0) if size > MAX_ROW_SIZE else Row(_fields(row, meanings), size, 0.0)


def _fields(row: pyarrow.RecordBatch, meanings: Meanings) -> dict[str, Any]:
    fields = {}
    for name, column in zip(row.schema.names, row.columns, strict=True):
        # Python has no type for the nanoseconds in which pandas writes times.
        value = (column.cast(pyarrow.string()) if pyarrow.types.is_timestamp(column.type) else column)[0].as_py()
        if meant := meanings.get(name):
            value = list(map(meant, value)) if isinstance(value, list) else meant(value)
        fields[name] = value
    return fields


def _meanings(schema: pyarrow.Schema) -> Meanings:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features") or {}
    meanings: Meanings = {}
    for column in schema:
        feature = features.get(column.name, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            meanings[column.name] = dict(enumerate(feature.get("names", ()))).get
        elif getattr(column.type, "value_type", column.type) == pyarrow.float32():
            meanings[column.name] = _shortest
    return meanings


def _shortest(number: float | None) -> float | None:
    """Widened to 64 bits, the answer 0.1 would be spelt 0.10000000149011612."""
    return None if number is None else float(str(np.float32(number)))
