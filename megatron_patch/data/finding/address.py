"""One dataset as a user names it: a file, a folder, a pattern or a hub dataset, and what is to be taken of it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_patch.data.sources.row import Stated
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS, is_split_word, split_called
from megatron_patch.errors import UserError

HUB = "hf://"
HELD_OUT = "held-out"  #: as the split to take: val, or else test, or else all

_OPTION = re.compile(r"(.+)#(?:(\d{1,18})|(\w+)=([^#/]*))", re.DOTALL)


@dataclass(frozen=True)
class Address:
    place: str
    rows: int | None = None  #: how many to take, from the start of each split
    config: str | None = None
    split: str | None = None  #: the only one to take
    used_as: str | None = None  #: the split that all its rows go to
    without: frozenset[Path] = frozenset()  #: files that a folder or a meta file does not bring, by `lasting_name`
    #: By place, what `files_at` has found. Copies share it, so that they all see the same files.
    listings: dict[str, tuple[Path, list[str]]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, written: "str | Path | Address") -> "Address":
        """As in `rows.jsonl#500` or `hf://datasets/OWNER/NAME#config=charts#split=test#as=val`."""
        if isinstance(written, Address):
            return written
        if os.path.lexists(written) or not (option := _OPTION.fullmatch(str(written))):
            return cls(str(written))
        rest, count, name, value = option.groups()
        address, name = cls.of(rest), str(name).lower()
        if count and int(count):
            return replace(address, rows=int(count))
        if name in ("config", "split") and value:
            return replace(address, config=value) if name == "config" else replace(address, split=value)
        if name == "as" and (split := split_called(value)):
            return replace(address, used_as=split)
        raise UserError(
            f"{written} ends wrongly. Give #N for N rows, #config=NAME, #split=NAME, or #as=train, val or test."
        )

    @property
    def on_hub(self) -> bool:
        return self.place.startswith(HUB)

    @property
    def is_file(self) -> bool:
        """Rather than a folder, a pattern or a hub dataset. It need not exist."""
        is_pattern = re.search(r"[*?\[{]", self.place) and not os.path.lexists(self.place)
        return not (self.on_hub or is_pattern or os.path.isdir(self.place))  # noqa: PTH112 (a name may be too long)

    def select[T](self, files: list[T], split_of: Callable[[T], Stated | None]) -> list[T]:
        """Those that may hold the split that is asked for. If no file is named for it, their rows may be."""
        if self.split is None:
            return files
        stated = [(file, split_of(file) or Stated("train", "")) for file in files]
        if named := [file for file, own in stated if own.name == self.split]:
            return named
        for wanted in self.kinds:
            if found := [file for file, own in stated if own.split == wanted]:
                return found
        if self.split == HELD_OUT or not self.on_hub:
            return files
        names = ", ".join(dict.fromkeys(own.name or own.split for _, own in stated))
        raise UserError(f"{self.place} has no file in the split {self.split}, only in {names}. Choose one of those.")

    @property
    def kinds(self) -> tuple[str | None, ...]:
        """Of train, val and test, those that `split` may mean, the likeliest first."""
        if self.split == HELD_OUT:
            return HELD_OUT_SPLITS
        return (split_called(self.split),) if is_split_word(self.split or "") else ()
