"""Annotation files given where a dataset is expected."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from megatron_patch.data.shards.write import write_dataset

COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
DATASET_SUFFIXES = (".yaml", ".yml", ".tar", *COMPRESSED_TARS)


def is_annotation_file(data: str) -> bool:
    return Path(data).is_file() and not data.lower().endswith(DATASET_SUFFIXES)


@contextmanager
def as_dataset(data: str, val_fraction: float = 0.0) -> Iterator[str]:
    """`data` itself or, for an annotation file, shards of it that last as long as the block."""
    if not is_annotation_file(data):
        yield data
        return
    with TemporaryDirectory(prefix="megatron-patch-") as scratch:
        shards = Path(scratch, Path(data).stem)
        write_dataset([Path(data)], shards, val_fraction=val_fraction)
        yield str(shards)
