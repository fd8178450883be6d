"""The split that a row, a file's name or its folder states, in the words that Hugging Face's `datasets` knows."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.fields import is_empty, show
from megatron_patch.data.sources.row import Stated

UNCLEAR = "unclear"  #: in place of a split, for a name such as train_val.json
UNSTATED = "since nothing names a split"

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "minival"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "testmini", "minitest", "testdev"), "test"),
    **dict.fromkeys(("testa", "testb", "testc"), "test"),
}
_WORD = re.compile(r"[^\W\d_]+")


def split_called(name: object) -> str | None:
    """Any word of a name counts, as in captions_val2014.json, but no part of one, as in latest."""
    found = {_WORDS[word] for word in _WORD.findall(str(name).lower()) if word in _WORDS}
    if len(found) > 1:
        return UNCLEAR if "train" in found else "test"
    return found.pop() if found else None


def split_of_file(file: Path, root: Path | None = None) -> Stated | None:
    """`root` is the folder that was given, if one was. Within it, a held-out split wins over train."""
    stated = [Stated(own, "by name")] if (own := split_called(file.name)) else []
    for folder in reversed(file.relative_to(root).parent.parts if root else ()):
        if split := split_called(folder):
            stated.append(Stated(split, f"by the folder {folder}"))
    for wanted in (("val", "test"), ("train",), (UNCLEAR,)):
        if nearest := next((each for each in stated if each.split in wanted), None):
            return nearest
    return _split_above(root or file.parent)


def _split_above(nearest: Path) -> Stated | None:
    """These may be anybody's, such as ~/dev. One counts if it has a twin for training, or is called nothing else."""
    nearest = Path(os.path.abspath(nearest))  # noqa: PTH100 (a link's name, not its target's)
    for folder in (nearest, *nearest.parents):
        if not (split := split_called(folder.name)) or split == UNCLEAR:
            continue
        twin = _WORD.sub(lambda word: "train" if word[0].lower() in _WORDS else word[0], folder.name)
        is_plain = folder.name.lower().rstrip("0123456789") in _WORDS.keys() - {"dev"}
        if (is_plain and folder == nearest) or folder.with_name(twin).is_dir():
            return Stated(split, f"by the folder {folder.name}")
    return None


def split_of_row(fields: Mapping[str, Any], file: Path) -> Stated | None:
    """An image folder's metadata may also list the images of several splits' folders."""
    if not is_empty(named := fields.get("split")):
        own = split_called(named)
        return Stated(own if own and own != UNCLEAR else "", f"by the rows' `split`, {show(named)}")
    listed = fields.get("file_name") if file.name.lower().startswith("metadata.") else None
    for folder in listed.replace("\\", "/").split("/")[:-1] if isinstance(listed, str) else ():
        if own := split_called(folder):
            return Stated(own, f"by their images' folder, {folder}")
    return None


def settle(of_row: Stated | None, of_file: Stated | None) -> Stated:
    """A row trains only if neither it nor its file is held out."""
    is_file_held_out = of_file is not None and of_file.split in ("val", "test")
    if of_row and of_row.split and not (of_row.split == "train" and is_file_held_out):
        return of_row
    return of_file or Stated("train", f"{of_row.why}, which is not held out" if of_row else UNSTATED)
