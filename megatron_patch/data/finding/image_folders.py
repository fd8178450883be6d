"""Hugging Face's image folders, where the place of an image gives its split and its class."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePath

from megatron_patch.data.finding.described import Cards
from megatron_patch.data.sources.draft import IMAGE_SUFFIXES
from megatron_patch.data.sources.fields import as_list
from megatron_patch.data.sources.inputs import suffix_of
from megatron_patch.data.sources.json_files import open_text
from megatron_patch.data.sources.row import MAX_ROW_SIZE, Row, Source, Stated
from megatron_patch.data.sources.splits import (
    HELD_OUT_SPLITS,
    is_split_word,
    own_fields,
    split_called,
    split_of_file,
    strictest,
)


class ImageFolder:
    def __init__(self, root: Path, media: Iterable[str] | None = None) -> None:
        """`media` are the paths within it, for one that may not be on the disk yet."""
        self._root = root
        self._listed: dict[PurePath, set[str]] = defaultdict(set)
        for folder in map(PurePath, {name.rpartition("/")[0] for name in media or ()}):
            for inner in (folder, *folder.parents)[:-1]:
                self._listed[inner.parent].add(inner.name)
        self._split_folder = cache(self._find_split_folder)
        self._of_root = split_of_file(root / "_", root)

    def split_of(self, name: str) -> Stated | None:
        if folder := self._split_folder(PurePath(name).parent):
            return strictest(Stated(str(split_called(folder)), f"by the folder {folder}"), self._of_root)
        # Only a whole part of the name counts, since many names are random.
        word = next(filter(is_split_word, re.split("[-_. ]", PurePath(name).stem)), None)
        return strictest(Stated(str(split_called(word)), "by name") if word else None, self._of_root)

    def _find_split_folder(self, folder: PurePath) -> str | None:
        """The first along the path. Among other folders, train and test_tube are classes."""
        for inner in reversed((folder, *folder.parents)[:-1]):
            if split_called(inner.name):
                siblings = self._listed.get(inner.parent) or next(os.walk(self._root / inner.parent), ("", [], []))[1]
                is_any_held_out = any(
                    is_split_word(name) and split_called(name) in HELD_OUT_SPLITS for name in siblings
                )
                if all(map(split_called, siblings)) or (is_split_word(inner.name) and is_any_held_out):
                    return inner.name
        return None

    def sources(self, splits: Mapping[str, Stated | None]) -> list[Source]:
        """Each file is a row, with its folder's name as its `label`, and a .txt file of its name as its caption."""
        by_split = defaultdict(list)
        for name, split in splits.items():
            by_split[split].append(name)
        root = self._root
        return [Source(root, self._rows(names), media_root=root, split=split) for split, names in by_split.items()]

    def _rows(self, names: list[str]) -> Iterator[Row]:
        for number, name in enumerate(names, 1):
            fields = {"id": name, "image" if suffix_of(name) in IMAGE_SUFFIXES else "video": name}
            classes = list((folder := PurePath(name).parent).parts)
            if split_folder := self._split_folder(folder):
                classes.remove(split_folder)
            if classes:
                fields["label"] = classes[-1]
            if (beside := (self._root / name).with_suffix(".txt")).is_file():
                with open_text(beside) as (file, _):
                    fields["caption"] = file.read(MAX_ROW_SIZE + 1).rstrip("\n")
            yield Row(fields, len(fields.get("caption", "")), number / len(names))


def with_splits_of_images(metadata: Source) -> Source:
    """One metadata file may list the images of several splits."""
    root, cards = metadata.path.parent, Cards()
    images = ImageFolder(root)

    def placed(row: Row) -> Row:
        columns = [value for name, value in own_fields(row).items() if name.endswith(("file_name", "file_names"))]
        names = [name.replace("\\", "/") for value in columns for name in as_list(value) if isinstance(name, str)]
        inside = [name for name in names if not name.startswith("/") and ".." not in name]
        return row._replace(split=strictest(*(cards.split_of(root / name) or images.split_of(name) for name in inside)))

    return metadata if metadata.split else replace(metadata, rows=map(placed, metadata.rows))
