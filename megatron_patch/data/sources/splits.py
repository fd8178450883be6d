"""The split that a row, a file's name or its folder states, in the words that Hugging Face's `datasets` knows."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.fields import Fields, is_empty, show
from megatron_patch.data.sources.json_files import parse_row
from megatron_patch.data.sources.row import Row, RowError, Stated

UNCLEAR = "unclear"  #: in place of a split, for a name such as train_val.json
HELD_OUT_SPLITS = ("val", "test")
UNSTATED = "since nothing names a split"

_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "minival", "valset", "holdout", "heldout"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "testmini", "minitest", "testdev"), "test"),
    **dict.fromkeys(("testa", "testb", "testc", "testset"), "test"),
}
_WORD = re.compile(r"[^\W\d_]+")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def split_called(name: object) -> str | None:
    """Any word of a name counts, as in captions_val2014.json, but no part of one, as in latest."""
    found = {_WORDS[word] for word in _WORD.findall(str(name).lower()) if word in _WORDS}
    if len(found) > 1:
        return UNCLEAR if "train" in found else "test"
    return found.pop() if found else None


def is_split_word(name: str) -> bool:
    """And nothing else, but for a number, as in val2014."""
    return name.lower().rstrip("0123456789") in _WORDS


def split_named(name: str, why: str) -> Stated:
    """For what is known to be a split's name. One that is neither val nor test trains."""
    kind = split_called(name)
    return Stated(kind if kind and kind in HELD_OUT_SPLITS else "train", why, name)


def strictest(*stated: Stated | None) -> Stated | None:
    """The first that holds out, or else the first that says train, or else one that is unclear."""
    given = [each for each in stated if each]
    return min(given, key=lambda each: (each.split == UNCLEAR, each.split == "train"), default=None)


def split_of_file(file: Path, root: Path | None = None) -> Stated | None:
    """`root` is the folder that was given, if one was."""
    stated = [Stated(own, "by name")] if (own := split_called(file.name)) else []
    if shard := _SHARD.match(file.name):
        stated = [split_named(shard[1], "by name")]
    for folder in reversed(file.relative_to(root).parent.parts if root else ()):
        if split := split_called(folder):
            stated.append(Stated(split, f"by the folder {folder}"))
    return strictest(*stated, _split_above(root or file.parent, is_sure=bool(stated)))


def splits_of_tars(root: Path, names: Iterable[str]) -> dict[str, str]:
    """Each tar's split, as for annotation files. One whose name is unclear is held out."""
    stated = {name: split_of_file(root / name, root) for name in names}
    return {name: own.split.replace(UNCLEAR, "val") if own else "train" for name, own in stated.items()}


def _split_above(nearest: Path, is_sure: bool) -> Stated | None:
    """These may be anybody's, such as ~/dev. One counts if it has a twin for training.

    The nearest also counts if it is called nothing else, unless the file `is_sure` of its split.
    """
    nearest = Path(os.path.abspath(nearest))  # noqa: PTH100 (a link's name, not its target's)
    for folder in (nearest, *nearest.parents):
        if (split := split_called(folder.name)) and split in HELD_OUT_SPLITS:
            is_plain = folder == nearest and is_split_word(folder.name) and folder.name != "dev" and not is_sure
            if is_plain or _has_twin_for_training(folder):
                return Stated(split, f"by the folder {folder.name}")
    return None


def _has_twin_for_training(folder: Path) -> bool:
    def other_words(name: str) -> list[str]:
        return [word for word in _WORD.findall(name.lower()) if word not in _WORDS]

    _, siblings, _ = next(os.walk(folder.parent), ("", [], []))
    return any(split_called(name) == "train" and other_words(name) == other_words(folder.name) for name in siblings)


def split_of_row(read: Row, fields: Mapping[str, Any]) -> Stated | None:
    """What the row says itself, in its `fields` or by the place of its image."""
    if is_empty(named := fields.get("split")):
        return read.split
    own = split_named(str(named).strip(), f"by the rows' `split`, {show(named)}")
    is_known = split_called(named) not in (None, UNCLEAR)
    return strictest(own if is_known else own._replace(split=UNCLEAR), read.split)


def settle(of_row: Stated | None, of_file: Stated | None) -> Stated:
    """A row trains only if neither it nor its file is held out."""
    if of_row and of_row.split == UNCLEAR:  # a split of another name, such as restval
        return of_file or of_row._replace(split="train", why=f"{of_row.why}, which is not held out")
    return strictest(of_row, of_file) or Stated("train", UNSTATED)


def own_fields(read: Row) -> Mapping[str, Any]:
    """For a look at a row before it is read. A faulty one has none."""
    try:
        return Fields(parse_row(read.content) if isinstance(read.content, str) else read.content, "the row").left
    except RowError:
        return {}
