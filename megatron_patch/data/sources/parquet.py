"""Rows of a Parquet file, whose media may be embedded as Hugging Face datasets embed them."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow
import pyarrow.parquet

from megatron_patch.data.sources.row import MAX_ROW_SIZE, MAX_ROW_VALUES, Row, row_too_large
from megatron_patch.errors import UserError


def parquet_rows(path: Path) -> Iterator[Row]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            contents = (row for group in range(file.num_row_groups) for row in _group_rows(file, group))
            total = file.metadata.num_rows
            for number, row in enumerate(contents, 1):
                yield row._replace(progress=number / total)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}. Check that the file is whole.") from None


def _group_rows(file: pyarrow.parquet.ParquetFile, group: int) -> Iterator[Row]:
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
        yield Row(row_too_large(), 0, 0.0) if size > MAX_ROW_SIZE else Row(row.to_pylist()[0], size, 0.0)
