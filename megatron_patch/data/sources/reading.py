"""What a user says about how annotation files are to be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_patch.config.data import DataConfig
from megatron_patch.data.sources.columns import Columns
from megatron_patch.errors import UserError


@dataclass(frozen=True)
class Reading:
    media_roots: Sequence[Path] = ()
    columns: Columns = Columns()
    bit_depth: int | None = None  #: of the levels in 16-bit images that do not state theirs

    def __post_init__(self) -> None:
        for root in self.media_roots:
            if not root.is_dir():
                raise UserError(
                    f"The media root {root} is not a folder. Give the folder that the rows' paths start from."
                )

    @classmethod
    def of(cls, data: DataConfig) -> "Reading":
        columns = Columns(data.question, data.answer, tuple(data.image), data.system)
        return cls([Path(root).expanduser() for root in data.media_root], columns, data.bit_depth)


#: Rows in a known dialect, with their media beside their file.
AS_THEY_ARE = Reading()
