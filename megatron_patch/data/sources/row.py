"""A row of an annotation file: what a file yields, the error that rejects it, and the limits on its size."""

import io
import pickle
import pickletools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from megatron_patch.data.record import Settings

MAX_ROW_SIZE = 64 * 2**20  #: characters of JSON or text, or bytes of Parquet, embedded media included
MAX_ROW_VALUES = 2_000_000  #: commas and opening brackets; a parsed value takes many times the room of its text
MAX_NESTING = 64
MAX_IMAGE_BYTES = 512 * 2**20
MAX_VIDEO_BYTES = 4 * 2**30
#: What says how much a turn trains. The flags are true or false, and the others may be numbers.
LOSS_FLAGS = ("loss", "train", "training", "loss_mask")
LOSS_FIELDS = (*LOSS_FLAGS, "weight", "loss_weight", "loss_scale", "sample_weight")


class Struct(dict[str, Any]):
    """An object in a table's column, which shares its keys and their types with the other rows."""


class Timestamp(str):
    """From a table, which may have made it of a text that was spelt otherwise."""


class RowError(Exception):
    """Rejects one row. `cause` is a fixed phrase, by which rejections are counted; `detail` is a sentence or two."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


def row_too_large() -> RowError:
    return RowError(
        "row too large",
        f"a row may hold {MAX_ROW_SIZE >> 20} MiB and {MAX_ROW_VALUES:,} values. "
        "Split it, or keep its media in files of their own.",
    )


def row_too_deep() -> RowError:
    return RowError("row nested too deeply", f"lists and objects may be nested {MAX_NESTING} deep. Flatten the row.")


class Row(NamedTuple):
    content: str | dict[str, Any] | RowError  #: JSON text that a worker will parse, fields, or why there are none
    size: int  #: roughly, in bytes
    progress: float  #: the share of the file read so far
    line: int | None = None
    id: str | None = None  #: for a row that is rejected as it is read
    part: str | None = None  #: names the dataset within its split, if that is to be kept apart
    settings: Settings | None = None  #: from the meta file that lists its file, if one does
    split: "Stated | None" = None  #: that of its image, in an image folder
    number: int | None = None  #: in its file, where rows before it were passed over


class Stated(NamedTuple):
    split: str
    why: str  #: for the report, such as "by name"
    name: str | None = None  #: what the dataset calls it


@dataclass(frozen=True)
class Source:
    """One annotation file. It is not read until `rows` is."""

    path: Path
    rows: Iterator[Row]
    media_root: Path | None = None  #: where the file itself says that its media are
    subfolders: tuple[str, ...] = ()  #: of a media root, by the dataset's convention, such as "train2014"
    optional_prefix: str = ""  #: a pattern for the start of its media paths, which some copies of the dataset lack
    companions: tuple[Path, ...] = ()  #: the other files that its rows are made from
    listed_as: str | None = None  #: its name in a meta file
    repeats: int = 1
    reread: Callable[[], Iterable[Row]] = tuple  #: its rows from the start, leaving `rows` where it is
    left_out: Counter[str] = field(default_factory=Counter)  #: what gives no row and is no fault; filled by reading
    split: Stated | None = None
    used_as: str | None = None  #: the split that the user has chosen for all its rows
    folder: Path | None = None  #: the dataset's, if it was found in one
    is_downloaded: bool = False  #: its rows may then name no file outside `folder` and the user's media roots
    longer_name: str | None = None  #: if another input has the same plain name
    renamed: Mapping[str, str] = field(default_factory=dict)  #: its own names of columns, and the dialect's for them

    def numbered(self) -> Iterator[tuple[int, Row]]:
        return ((row.number or number, row) for number, row in enumerate(self.rows, 1))

    @property
    def usual_split(self) -> str:
        """That of its rows which name none."""
        return self.used_as or (self.split.split if self.split else "train")

    @property
    def name(self) -> str:
        """As records give it."""
        return self.longer_name or self.plain_name

    @property
    def plain_name(self) -> str:
        in_folder = self.folder in self.path.parents
        name = self.path.relative_to(self.folder) if self.folder and in_folder else self.path.name
        return str(name).encode(errors="replace").decode()


class _NoClasses(pickle.Unpickler):
    """Reads plain containers alone, so nothing in a pickle can run."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise RowError("refused pickle", f"a pickle names {module}.{name}, and only plain lists and bytes are read")


def unpickle(content: bytes, max_values: int = MAX_ROW_VALUES) -> Any:
    # The unpickler builds everything before it can be counted, and sizes its memo by the largest index it meets.
    for count, (operation, argument, _) in enumerate(pickletools.genops(content)):
        if count > 2 * max_values or (operation.name.endswith("PUT") and int(argument or 0) > max_values):
            raise row_too_large()
    return _NoClasses(io.BytesIO(content)).load()
