"""Indexes raw tars in Energon's format, one file at a time, so that an interrupted run loses one tar's work.

An index is named after its tar's size and time and appears by a rename. Processes that meet therefore cannot harm each
other, and the locks only keep them from doing the same work twice.
"""

import fcntl
import hashlib
import json
import os
import struct
import tarfile
import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.console import Console

from megatron_patch.data.datasets.decoding import suffix_of
from megatron_patch.data.energon.internals import EPath, skip_meta_re, split_name_re
from megatron_patch.data.workers import Workers
from megatron_patch.errors import UserError

INDEX_FOLDER = ".megatron-patch-index"
_PROGRESS_LINES = 20
_MAX_SUFFIXES = 50


@dataclass(frozen=True)
class TarIndex:
    stem: str  #: a local path; STEM.tar.idx has the offsets and STEM.json the fields below
    samples: int
    suffixes: list[str]  #: of the files in the tar, without the dot


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MEGATRON_PATCH_CACHE") or Path(home, "megatron-patch")).absolute()


def index_tars(tars: Sequence[EPath], workers: int = 0) -> tuple[list[TarIndex], int]:
    """Each tar's index, and how many were not there yet."""
    indexer = _Indexer(tars)
    found = [indexer.find(number) for number in range(len(tars))]
    missing = [number for number, index in enumerate(found) if index is None]
    console = Console(stderr=True, highlight=False)
    with closing(Workers(indexer, min(workers, len(missing)) if len(missing) > 1 else 0)) as pool:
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
                with Path(f"{stem}.lock").open("ab") as lock:
                    if not _take(lock.fileno(), wait):
                        return None
                    index = self.find(number) or _write_index(self._tars[number], stem)
                    Path(lock.name).unlink(missing_ok=True)
                    return index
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


def _take(lock: int, wait: bool) -> bool:
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except (BlockingIOError, PermissionError):
        return wait
    except OSError:  # some cluster file systems have no locks
        pass
    return True


def _write_index(tar: EPath, stem: Path) -> TarIndex:
    offsets, suffixes = _scan(tar)
    index = TarIndex(str(stem), len(offsets) - 1, sorted(suffixes))
    facts = {name: value for name, value in asdict(index).items() if name != "stem"}
    contents = {"tar.idx": struct.pack(f"{len(offsets)}Q", *offsets), "json": json.dumps(facts).encode()}
    for ending, content in contents.items():
        staging = Path(f"{stem}.{uuid.uuid4().hex}.partial")
        try:
            staging.write_bytes(content)
            staging.replace(f"{stem}.{ending}")
        finally:
            staging.unlink(missing_ok=True)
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
