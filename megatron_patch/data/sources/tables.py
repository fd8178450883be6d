"""The one way in for tables: Parquet, Arrow, CSV and TSV."""

from collections.abc import Iterator, Set
from pathlib import Path

from megatron_patch.data.sources.csv_files import csv_rows
from megatron_patch.data.sources.row import Row

SUFFIXES = (".parquet", ".arrow", ".csv", ".tsv")


def table_rows(path: Path, named: Set[str]) -> Iterator[Row]:
    """`named` are the columns that the user's options name, in lower case. Nothing is read before the first row."""
    if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return csv_rows(path, named)
    from megatron_patch.data.sources import arrow, parquet

    return arrow.arrow_rows(path) if path.suffix.lower() == ".arrow" else parquet.parquet_rows(path)
