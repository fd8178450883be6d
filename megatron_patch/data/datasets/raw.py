"""Raw WebDataset tars: which files a path means, and which split each belongs to."""

import fnmatch
import logging
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from megatron_patch.data.annotations import COMPRESSED_TARS
from megatron_patch.data.datasets.energon import META, is_energon_dataset
from megatron_patch.data.datasets.raw_samples import read_by_suffix
from megatron_patch.data.datasets.storage import expand_braces, resolve
from megatron_patch.data.datasets.stored import Shard, Stored
from megatron_patch.data.datasets.tar_index import index_tars
from megatron_patch.data.energon.internals import EPath
from megatron_patch.data.shards.format import SPLITS
from megatron_patch.data.shards.pool import available_cores
from megatron_patch.errors import UserError

logger = logging.getLogger(__name__)

_WORKERS_PER_RANK = 4
_PATTERN = re.compile(r"[{*?]")
_SPLIT_WORDS = {"val": "val", "valid": "val", "validation": "val", "test": "test", "train": "train"}


@dataclass(frozen=True)
class RawTars:
    name: str
    root: EPath
    tars: dict[str, EPath]  #: by their path from the root

    def splits(self) -> dict[str, str]:
        """Each tar's split, by the last word such as `val` in its path. If that leaves none to train, all do."""
        splits = {}
        for name in self.tars:
            words = [_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS]
            splits[name] = words[-1] if words else "train"
        return splits if "train" in splits.values() else dict.fromkeys(splits, "train")

    def stored(self, split: str) -> Stored:
        names = [name for name, its_split in self.splits().items() if its_split == split]
        if split == "train" and (others := sorted(self.tars.keys() - set(names))):
            logger.warning("%d of the tars in %s, such as %s, are held out by name.", len(others), self.root, others[0])
        indexes, _ = index_tars([self.tars[name] for name in names], min(available_cores(), _WORKERS_PER_RANK))
        shards = [
            Shard(name, self.tars[name], EPath(f"{index.stem}.tar"), index.samples)
            for name, index in zip(names, indexes, strict=True)
        ]
        suffixes = {suffix for index in indexes for suffix in index.suffixes}
        return read_by_suffix(Stored(self.name, self.root, shards, None), suffixes)


def index_ahead(data: str, workers: int | None) -> str:
    """Indexes every split, and describes the result."""
    path = resolve(data)
    if path.is_dir() and is_energon_dataset(path):
        return f"{data} is an Energon dataset, which has its index."
    raw = find_tars(path)
    indexes, made = index_tars(list(raw.tars.values()), available_cores() if workers is None else workers)
    samples: Counter[str] = Counter()
    for split, index in zip(raw.splits().values(), indexes, strict=True):
        samples[split] += index.samples
    folders = sorted({str(Path(index.stem).parent) for index in indexes})
    return (
        f"Tars: {made:,} indexed, {len(indexes) - made:,} indexed before.\n"
        f"Samples: {', '.join(f'{samples[split]:,} {split}' for split in SPLITS if split in samples)}.\n"
        f"The index is in {folders[0]}" + (f" and {len(folders) - 1:,} more like it." if folders[1:] else ".")
    )


def find_tars(path: EPath) -> RawTars:
    """`path` is a tar, a folder with tars at any depth, or a pattern such as `part-{000..127}.tar` or `*/a*.tar`."""
    root = path
    if path.is_file():
        root, names = path.parent, [path.name]
    elif path.is_dir():
        names = _list(path)
    elif _PATTERN.search(str(path)):
        while _PATTERN.search(str(root.internal_path)) and not root.is_dir():
            root = root.parent
        names = _expand(root, path.relative_to(root))
    else:
        raise UserError(f"The dataset {path} does not exist. Check the path.")
    for name in names:
        if name.endswith(COMPRESSED_TARS):
            raise UserError(f"{root / name} is compressed, so it cannot be read by index. Decompress it to a .tar.")
    tars = {name: root / name for name in names if name.endswith(".tar")}
    if not tars:
        raise UserError(
            f"{path} is not a folder of shards, a metadataset or WebDataset tars. "
            "Make shards of annotation files with `megatron-patch shard`."
        )
    return RawTars(path.name.removesuffix(".tar") if path.is_file() else root.name, root, tars)


def _list(folder: EPath) -> list[str]:
    """Hidden folders hold unfinished shards, among other things."""
    names = sorted(name for file in folder.walk() if not (name := file.relative_to(folder)).startswith("."))
    for name in names:
        inner, found, _ = name.partition(f"/{META}/")
        if found and "/." not in inner:
            raise UserError(
                f"{folder} holds the Energon dataset {inner}, whose splits and fields would be lost if its tars were "
                "read raw. Give that folder, or list several in a metadataset."
            )
    return [name for name in names if "/." not in name]


def _expand(root: EPath, pattern: str) -> list[str]:
    options = expand_braces(pattern)
    if not _PATTERN.search("".join(options)):
        return list(dict.fromkeys(options))
    listed = _list(root) if root.is_dir() else []
    matches = (name for each in options for name in fnmatch.filter(listed, each) if name.count("/") == each.count("/"))
    return list(dict.fromkeys(matches))
