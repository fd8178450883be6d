"""What a user says about how annotation files are to be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.data.sources.columns import Columns


@dataclass(frozen=True)
class Reading:
    media_roots: Sequence[Path] = ()
    columns: Columns = Columns()
    bit_depth: int | None = None  #: of the levels in 16-bit images that do not state theirs

    @classmethod
    def of(cls, data: DataConfig) -> "Reading":
        columns = Columns(data.question, data.answer, tuple(data.image), data.system)
        return cls(list(map(Path, data.media_root)), columns, data.bit_depth)


#: Rows in a known dialect, with their media beside their file.
AS_THEY_ARE = Reading()
