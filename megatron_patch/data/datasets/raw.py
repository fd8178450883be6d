"""Raw WebDataset tars: which files a path means, which split each belongs to, and their index in Energon's format.

Each tar has an index of its own, named after its size and time, which appears by a rename. Processes that meet
therefore cannot harm each other, and the locks only keep them from doing the same work twice.
"""

import fnmatch
import hashlib
import json
import logging
import os
import re
import struct
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
from rich.console import Console

from megatron_patch.data.datasets.energon import expand_braces, is_energon_dataset, resolve
from megatron_patch.data.datasets.foreign import suffix_of
from megatron_patch.data.datasets.sample_types import read_by_suffix
from megatron_patch.data.datasets.tar_files import Shard, Stored
from megatron_patch.data.energon.internals import EPath, skip_meta_re, split_name_re
from megatron_patch.data.shards.format import COMPRESSED_TARS, META, SPLITS
from megatron_patch.data.sources.splits import split_called, splits_of_tars
from megatron_patch.data.workers import Workers, available_cores
from megatron_patch.errors import UserError
from megatron_patch.files import write_bytes

logger = logging.getLogger(__name__)

_WORKERS_PER_RANK = 4
_PATTERN = re.compile(r"[{*?]")
_EARLY_WORDS = ("val", "valid", "validation", "test", "train")
INDEX_FOLDER = ".megatron-patch-index"
_PROGRESS_LINES = 20
_MAX_SUFFIXES = 50


@dataclass(frozen=True)
class RawTars:
    name: str
    root: EPath
    tars: dict[str, EPath]  #: by their path from the root

    def splits(self) -> dict[str, str]:
        return splits_of_tars(Path(self.root.internal_path), self.tars)

    def early_splits(self) -> dict[str, str]:
        """As runs of early releases began: by the last word such as `val` below the root."""
        splits = {}
        for name in self.tars:
            words = [word for word in re.findall("[a-z]+", name.lower()) if word in _EARLY_WORDS]
            splits[name] = str(split_called(words[-1])) if words else "train"
        return splits

    def stored(self, split: str, splits: Mapping[str, str]) -> Stored:
        names = [name for name, its_split in splits.items() if its_split == split]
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


@dataclass(frozen=True)
class TarIndex:
    stem: str  #: a local path; STEM.tar.idx has the offsets and STEM.json the fields below
    samples: int
    suffixes: list[str]  #: of the files in the tar, without the dot


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MEGATRON_PATCH_CACHE") or Path(home, "megatron-patch")).absolute()


def index_tars(tars: Sequence[EPath], workers: int) -> tuple[list[TarIndex], int]:
    """Each tar's index, and how many were not there yet."""
    indexer = _Indexer(tars)
    found = [indexer.find(number) for number in range(len(tars))]
    missing = [number for number, index in enumerate(found) if index is None]
    console = Console(stderr=True, highlight=False)
    with closing(Workers(indexer, min(workers, len(missing)) if len(missing) > 1 else 0, arena=False)) as pool:
        # The first round passes over the tars that another process is busy with.
        results = [pool.submit("make", number, False) for number in missing]
        for done, (number, result) in enumerate(zip(missing, results, strict=True), 1):
            found[number] = result()
            if done % max(len(missing) // _PROGRESS_LINES, 10) == 0:
                console.print(f"Indexing: {done:,} of {len(missing):,} tars")
    indexes = [index or indexer.make(number, True) for number, index in enumerate(found)]
    return [index for index in indexes if index], len(missing)


class _Indexer:
    def __init__(self, tars: Sequence[EPath]) -> None:
        self._tars = tars
        self._stems = [_stems(tar) for tar in tars]

    def find(self, number: int) -> TarIndex | None:
        for stem in self._stems[number]:
            with suppress(OSError, ValueError, TypeError):  # a damaged index is made again
                index = TarIndex(str(stem), **json.loads(Path(f"{stem}.json").read_bytes()))
                if Path(f"{stem}.tar.idx").stat().st_size == 8 * (index.samples + 1):
                    return index
        return None

    def make(self, number: int, wait: bool) -> TarIndex | None:
        """None if another process is at it and `wait` is false."""
        for stem in self._stems[number]:
            try:
                stem.parent.mkdir(parents=True, exist_ok=True)
                with _locked(Path(f"{stem}.lock"), wait):
                    return self.find(number) or _write_index(self._tars[number], stem)
            except filelock.Timeout:
                return None
            except OSError as error:  # read-only or full, so on to the cache
                failure = error
        raise UserError(
            f"Cannot store the index of {self._tars[number]}: {failure}. "
            "Set MEGATRON_PATCH_CACHE to a folder that can be written."
        )


def _stems(tar: EPath) -> list[Path]:
    """Where the index may lie: beside a local tar, or else in the cache."""
    try:
        status = tar.stat()
    except OSError:
        raise UserError(f"{tar} does not exist or cannot be read. Check the path.") from None
    name = f"{tar.name}-{status.content_length}-{int(status.last_modified.timestamp() * 1e6)}"
    cached = cache_folder() / "indexes" / hashlib.sha256(os.fsencode(str(tar.parent))).hexdigest()[:16] / name
    return [cached] if str(tar).startswith("msc://") else [Path(str(tar.parent), INDEX_FOLDER, name), cached]


@contextmanager
def _locked(path: Path, wait: bool) -> Iterator[None]:
    """Raises filelock.Timeout if another process has the lock and `wait` is false. Forked children do not keep it."""
    path.touch()  # so that a folder that cannot be written fails before the tar is read
    lock = filelock.FileLock(path, fallback_to_soft=False)  # a soft lock would outlive a rank that is killed
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise
    except OSError:  # some cluster file systems have no locks
        pass
    try:
        yield
        path.unlink(missing_ok=True)
    finally:
        lock.release()


def _write_index(tar: EPath, stem: Path) -> TarIndex:
    offsets, suffixes = _scan(tar)
    index = TarIndex(str(stem), len(offsets) - 1, sorted(suffixes))
    write_bytes(Path(f"{stem}.tar.idx"), struct.pack(f"{len(offsets)}Q", *offsets))
    write_bytes(Path(f"{stem}.json"), json.dumps({"samples": index.samples, "suffixes": index.suffixes}).encode())
    return index


def _scan(path: EPath) -> tuple[list[int], set[str]]:
    """Where each sample starts and the last one ends. Energon's own indexer logs a damaged tar and goes on."""
    offsets: list[int] = []
    suffixes: set[str] = set()
    names_by_key: dict[str, set[str]] = {}
    last_key = None
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                match = split_name_re.match(member.name)
                if member.isdir() or skip_meta_re.match(member.name) or not match:
                    continue
                key, name = match.groups()
                if not member.isfile():
                    raise _repack(path, f"{member.name} is a link, not a file")
                if key != last_key and key in names_by_key:
                    raise _repack(path, f"the files of the sample {key} do not follow each other")
                if key != last_key:
                    offsets.append(member.offset)
                    last_key, names_by_key[key] = key, set()
                if name in names_by_key[key]:
                    raise UserError(f"{path} holds {member.name} twice. Pack it with one key for each sample.")
                names_by_key[key].add(name)
                if len(suffixes) < _MAX_SUFFIXES:
                    suffixes.add(suffix_of(name)[1:])
            # tarfile takes a cut or damaged header for the end.
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"it breaks off at byte {tar.offset:,}")
            if any(file.read(2 * tarfile.RECORDSIZE)):
                raise tarfile.ReadError("more data follows its end, as when tars are joined with cat")
            return [*offsets, tar.offset], suffixes
    except (OSError, tarfile.TarError) as error:
        raise UserError(f"{path} is not a whole, uncompressed tar ({error}). Copy or pack it again.") from None


def _repack(path: EPath, cause: str) -> UserError:
    return UserError(
        f"{path} is not a WebDataset: {cause}. Pack it again with "
        "`tar --sort=name --dereference --hard-dereference --exclude='._*'`, and one key for each sample."
    )
