"""Shards of annotations that last for one command."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePath
from tempfile import mkdtemp

from megatron_patch.config.data import DataConfig
from megatron_patch.data.checks import check_keys, require_training_rows
from megatron_patch.data.datasets.mixture import Member, Mixture
from megatron_patch.data.finding.address import Address
from megatron_patch.data.listing import Listed, holds_annotations, listed_in, mixture_of
from megatron_patch.data.shards.report import ShardReport, is_failed_run
from megatron_patch.data.shards.write import DRAWN, write_dataset
from megatron_patch.data.sources.reading import Reading
from megatron_patch.files import discard_folder

logger = logging.getLogger(__name__)


class TemporaryShards(ExitStack):
    """They last as long as the block."""

    def __init__(self, first_rows: int | None = None, to_train: bool = False) -> None:
        """With `first_rows`, only so many of each split are read, and the number of the others is estimated."""
        super().__init__()
        self._first_rows, self._to_train = first_rows, to_train
        self.cut: list[str] = []  #: the names of those that were not read to their end

    def member(self, listed: Listed) -> Member:
        if not holds_annotations(listed.address):
            return listed.member()
        address = listed.to_read()
        if self._to_train:
            require_training_rows(listed, listed.sources(address))
        if self._first_rows and self._first_rows < (address.rows or self._first_rows + 1):
            shards, report = self._write(listed, replace(address, rows=self._first_rows))
            marked = sum(
                count for stated, count in report.placed.items() if stated.split != "train" and stated != DRAWN
            )
            if listed.validates or report.read - marked < self._first_rows:
                return listed.member(shards)
            scale = min(1 / report.share_read, (address.rows or float("inf")) / self._first_rows)
            self.cut.append(listed.name)
            return replace(listed.member(shards), estimated_scale=scale)
        return listed.member(self._write(listed, address)[0])

    def _write(self, listed: Listed, address: Address) -> tuple[str, ShardReport]:
        shards = Path(mkdtemp(prefix="megatron-patch-"), PurePath(address.place).stem.strip(".") or "shards")
        self.callback(_remove, shards)
        report = write_dataset([address], shards, val_fraction=listed.val_fraction, reading=Reading.of(listed.config))
        if report.rejected or report.changes.total() or report.remarks.lines("rows") or report.names_splits:
            logger.warning(listed.describe(report))
        return str(shards), report


def _remove(shards: Path) -> None:
    if not is_failed_run(shards):  # the error names its list of rejected rows
        discard_folder(shards.parent)


@contextmanager
def temporary_data(config: DataConfig) -> Iterator[Mixture]:
    check_keys(config)
    with TemporaryShards() as shards:
        yield mixture_of(listed_in(config), shards.member)
