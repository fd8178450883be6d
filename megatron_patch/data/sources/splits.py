"""The split that a row, a file's name or its folder states, in the words that Hugging Face's `datasets` knows."""

import re
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from megatron_patch.data.sources.fields import as_id

UNCLEAR = "unclear"  #: in place of a split, for a name such as train_val.json

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "minival"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "testmini", "minitest", "testdev"), "test"),
}
_SHARD_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")


class Stated(NamedTuple):
    split: str
    why: str  #: for the report, such as "by its name"


def split_in_name(name: str) -> str | None:
    """Any word of a file's or folder's name counts, as in captions_val2014.json, but no part of one, as in latest."""
    found = {_WORDS[word] for word in re.findall(r"[^\W\d_]+", name.lower()) if word in _WORDS}
    if len(found) > 1:
        return UNCLEAR if "train" in found else "test"
    return found.pop() if found else None


def split_called(name: Any) -> str | None:
    """Of what is known to be a split's name, in which a beginning is enough, as in testA."""
    text = (as_id(name) or "").strip().lower()
    return split_in_name(text) or next((split for word, split in _WORDS.items() if text.startswith(word)), None)


def split_of_file(file: Path, root: Path | None = None) -> Stated | None:
    """`root` is the folder that was given, if one was. Within it, a held-out split wins over train."""
    shard = _SHARD_NAME.match(file.name)
    own = split_called(shard[1]) if shard else split_in_name(file.name)
    stated = [Stated(own, "by its name")] if own else []
    for folder in reversed(PurePath(file).relative_to(root).parent.parts if root else ()):
        if split := split_in_name(folder):
            stated.append(Stated(split, f"by the folder {folder}"))
    if stated:
        return min(stated, key=lambda each: (each.split == UNCLEAR, each.split == "train"))
    return _split_above(root or file.parent)


def _split_above(nearest: Path) -> Stated | None:
    """These folders may be anybody's, such as ~/dev, so each must be called nothing else, or have train beside it."""
    nearest = nearest.resolve()
    for folder in (nearest, *nearest.parents):
        word = folder.name.lower().rstrip("0123456789")
        if word in _WORDS and ((folder == nearest and word != "dev") or folder.with_name("train").is_dir()):
            return Stated(_WORDS[word], f"by the folder {folder.name}")
    return None


def split_of_row(named: str | None, of_file: Stated | None) -> Stated:
    """`named` is the row's `split`. A row trains only if neither it nor its file is held out."""
    own = split_called(named)
    if own and not (own == "train" and of_file and of_file.split in ("val", "test")):
        return Stated(own, "by the rows' `split`")
    return of_file or Stated("train", "since nothing names a split")
