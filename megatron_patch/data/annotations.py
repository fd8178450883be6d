"""Annotation files given where a dataset is expected."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from megatron_patch.data.shards.report import is_failed_run
from megatron_patch.data.shards.write import write_dataset

logger = logging.getLogger(__name__)

COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
DATASET_SUFFIXES = (".yaml", ".yml", ".tar", *COMPRESSED_TARS)


def is_annotation_file(data: str) -> bool:
    return Path(data).is_file() and not data.lower().endswith(DATASET_SUFFIXES)


@contextmanager
def as_dataset(data: str, val_fraction: float = 0.0, split: str | None = None) -> Iterator[str]:
    """`data` itself or, for an annotation file, shards of it that last as long as the block.

    With a `split`, all its rows go there, whatever splits it names itself.
    """
    if not is_annotation_file(data):
        yield data
        return
    shards = Path(mkdtemp(prefix="megatron-patch-"), Path(data).stem)
    try:
        report = write_dataset([Path(data)], shards, val_fraction=val_fraction, split=split)
        if report.rejected or report.changes.total() or report.remarks.lines("rows"):
            logger.warning("%s: %s", data, report.summary())
        yield str(shards)
    finally:
        if not is_failed_run(shards):  # the error names its list of rejected rows
            shutil.rmtree(shards.parent, ignore_errors=True)
