"""The one way in for tables: Parquet, Arrow, CSV and TSV."""

from collections.abc import Iterator, Set
from pathlib import Path

from megatron_patch.data.sources.row import Row

SUFFIXES = (".parquet",)


def table_rows(path: Path, named: Set[str]) -> Iterator[Row]:
    """`named` are the columns that the user's options name, in lower case. Nothing is read before the first row."""
    from megatron_patch.data.sources.parquet import parquet_rows

    return parquet_rows(path)
