"""Rows of a Parquet file, whose media may be embedded as Hugging Face datasets embed them."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow.parquet

from megatron_patch.data.sources import batches
from megatron_patch.data.sources.row import MAX_ROW_SIZE, MAX_ROW_VALUES, Row, row_too_large
from megatron_patch.errors import UserError


def parquet_rows(path: Path) -> Iterator[Row]:
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file, path.open("rb") as raw:
            groups = (_group_rows(file, raw, group) for group in range(file.num_row_groups))
            for number, row in enumerate(chain.from_iterable(groups), 1):
                yield row._replace(progress=number / file.metadata.num_rows)
    except batches.DAMAGE as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}. Check that the file is whole.") from None


def _group_rows(file: pyarrow.parquet.ParquetFile, raw: BinaryIO, group: int) -> Iterator[Row]:
    """The footer gives only a group's sums, and a page's header only the page's. Neither tells one value's size."""
    sizes = file.metadata.row_group(group)
    chunks, count = [sizes.column(column) for column in range(sizes.num_columns)], sizes.num_rows
    if sizes.total_byte_size >= count * MAX_ROW_SIZE or sum(c.num_values for c in chunks) > count * MAX_ROW_VALUES:
        yield from repeat(Row(row_too_large(), 0, 0.0), count)
        return
    readable, row_bytes, inflated = count, 1, 0
    for chunk in chunks:
        pages = list(_pages(raw, chunk))
        # A value that repeats is stored once, so each may be as large as a page.
        row_bytes += max((size for size, _, _ in pages), default=0) * chunk.num_values // count
        swollen = [(size, before) for size, stored, before in pages if size > batches.USUAL_RATIO * stored]
        # pyarrow cannot skip a page, so reading ends before it. In lists, values do not tell which row that is.
        for size, before in swollen:
            if inflated + size > batches.MAX_INFLATED:
                readable = min(readable, before if chunk.num_values == count else 0)
        inflated += max((size for size, _ in swollen if inflated + size <= batches.MAX_INFLATED), default=0)
    step = min(max(MAX_ROW_SIZE // row_bytes, 1), batches.BATCH_ROWS) if readable == count else 1
    for batch in islice(file.iter_batches(step, [group], use_threads=False), None if readable == count else readable):
        yield from batches.batch_rows(batch)
    yield from repeat(Row(batches.packed_too_large(), 0, 0.0), count - readable)


def _pages(raw: BinaryIO, chunk: pyarrow.parquet.ColumnChunkMetaData) -> Iterator[tuple[int, int, int]]:
    """Each page's unpacked and stored bytes, and the number of values before it. pyarrow does not show them."""
    raw.seek(min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset))
    before = 0
    while before < chunk.num_values:
        header = _thrift_struct(raw)  # numbered as PageHeader in parquet.thrift
        values = header.get(5, header.get(8, {1: 0}))[1]
        yield max(header[2], 4 * values), header[3], before  # a run of equal values takes no room until it is decoded
        before += values
        raw.seek(header[3], 1)


def _thrift_struct(raw: BinaryIO) -> dict[int, Any]:
    """The integers and structs, by field number, in Thrift's compact protocol."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := raw.read(1)[0]:
        number, kind = number + (byte >> 4), byte & 15
        if kind == 8:  # bytes
            raw.seek(_varint(raw), 1)
        elif kind > 2:  # a boolean has no more to it
            fields[number] = _thrift_struct(raw) if kind == 12 else _varint(raw) >> 1
    return fields


def _varint(raw: BinaryIO) -> int:
    byte = raw.read(1)[0]
    return byte if byte < 128 else byte - 128 + (_varint(raw) << 7)
