"""Finds the media that a row names. Nothing is ever downloaded."""

import base64
import filecmp
import itertools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from megatron_patch.data.sources.draft import BASE64_IMAGE, IMAGE_SUFFIXES, Location
from megatron_patch.data.sources.row import RowError, Source
from megatron_patch.errors import UserError

_URL = re.compile(r"[\w+.-]{2,20}(:[\w+.-]+)?://")


class MediaFinder:
    """Looks in one group of folders after another. Within a group, a path must mean one file."""

    def __init__(
        self, source: Source, roots: Sequence[Path], among_others: bool, named: Callable[[], Iterable[Location]]
    ) -> None:
        """`named` lists all the media of the source."""
        if missing := next((root for root in roots if not root.is_dir()), None):
            raise UserError(f"The media root {missing} is not a folder. Give the one that the rows' paths start from.")
        own = Path(os.path.abspath(source.path)).parent  # noqa: PTH100 (a link's folder, not its target's)
        given = [root.resolve() for root in roots]
        groups = [given, [own]]
        if among_others:  # a root may be meant for another input, so it does not simply win
            groups = [[own], given] if own.resolve() in given else [[*given, own]]
        groups += [[source.folder]] if source.folder else []
        if source.media_root:
            groups.insert(0, [source.media_root])
        usual = ([folder / name for folder in (*given, own, own.parent)] for name in source.subfolders)
        groups += [list(filter(os.path.isdir, group)) for group in usual]
        self._searched = ", ".join(dict.fromkeys(str(folder) for group in groups for folder in group))
        self._optional_prefix = re.compile(f"^(?:{source.optional_prefix})")
        self._groups = groups
        self._own = own
        self._named = named
        self._working_folder = [] if roots or source.is_downloaded else [Path.cwd()]
        self._bounds = [source.folder, *given] if source.folder and source.is_downloaded else []

    def find(self, location: Location, changes: Counter[str]) -> Path | bytes:
        """`changes` counts the files that come from the working folder."""
        if isinstance(location, bytes):
            return location
        if is_embedded(location):
            return _embedded(location)
        if _URL.match(location) and not location.startswith("file://"):
            raise RowError("remote media", f"{location[:300]} is not downloaded. Save it, and give its path.")
        if found := self._search(location, self._folders):
            return _only(found, location)
        if (found := self._in_working_folder(location)) and self._starts_from_working_folder:
            changes[f"media taken from the current folder, {self._working_folder[0]}"] += 1
            return found[0]
        if self._bounds:
            raise RowError(
                "missing media",
                f"{location[:300]} is not in the download, and a hub dataset may name no other file. "
                "If you have its media, give their folder with --media-root.",
            )
        if location.startswith(("/", "file://")):
            raise RowError("missing media", f"{location[:300]} does not exist. Correct the path.")
        raise RowError(
            "missing media", f"{location[:300]} is not in {self._searched}. Give its folder with --media-root."
        )

    @cached_property
    def _starts_from_working_folder(self) -> bool:
        """It does for all of a file's paths or for none, or a missing image would be replaced by a namesake."""
        for location in self._named():
            if isinstance(location, bytes) or is_embedded(location):
                continue
            found = self._search(location, self._folders)
            if found and not any(map(found[0].samefile, self._in_working_folder(location))):
                return False
        return True

    def _in_working_folder(self, location: str) -> list[Path]:
        return self._search(location, lambda name: [self._working_folder])

    def _search(self, location: str, groups: Callable[[str], Iterable[list[Path]]]) -> list[Path]:
        shorter = self._optional_prefix.sub("", location)
        without_prefix = [shorter] if shorter != location else []
        for name in itertools.chain(_spellings(location), without_prefix):
            for folders in groups(name):
                paths = [folder / name for folder in folders]
                if self._bounds:
                    paths = [Path(os.path.normpath(path)) for path in paths if is_within(path, self._bounds)]
                # Unlike Path.exists, this does not raise for a name that is too long or in a closed folder.
                if found := list(filter(os.path.exists, paths)):
                    return found
        return []

    def _folders(self, name: str) -> Iterator[list[Path]]:
        yield from self._groups
        # In demo/rows.json, "demo/images/1.png" starts from the folder above.
        top = name.removeprefix("./").partition("/")[0]
        yield from ([folder.parent] for folder in (self._own, *self._own.parents) if folder.name == top)


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    """By name, since every file of a download is a link that leads out of it."""
    return any(map(Path(os.path.abspath(path)).is_relative_to, folders))  # noqa: PTH100


def frames_in(folder: Path) -> list[Path]:
    """A folder's images in the order of the numbers in their names, so that 2.jpg comes before 10.jpg."""

    def order(path: Path) -> list[str | int]:
        return [int(run) if index % 2 else run for index, run in enumerate(re.split(r"(\d+)", path.stem))]

    frames = [p for p in folder.iterdir() if p.suffix.lower() in IMAGE_SUFFIXES and not p.name.startswith(".")]
    if not frames:
        raise RowError("missing media", f"the folder {folder} holds no images. Put the video's frames in it.")
    return sorted(sorted(frames), key=order)


def _spellings(location: str) -> Iterator[str]:
    """The path as written, then as Windows, macOS or a URI would have changed it."""
    name = location.removeprefix("file://")
    yield name
    plain = (unquote(name) if name != location else name).strip().replace("\\", "/")
    others = dict.fromkeys((plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)))
    yield from (other for other in others if other and other != name)


def _only(found: list[Path], location: str) -> Path:
    first = found[0]
    for other in found[1:]:
        if not first.samefile(other) and not filecmp.cmp(first, other, shallow=False):
            raise RowError(
                "ambiguous media",
                f"{location} could be {first} or {other}, which differ. "
                "Shard each input with only its own --media-root, or make the paths distinct.",
            )
    return first


def is_embedded(location: str) -> bool:
    return location.startswith("data:") or (location.startswith(BASE64_IMAGE) and "." not in location)


def _embedded(uri: str) -> bytes:
    try:
        return base64.b64decode("".join(uri.rpartition(",")[2].split()), validate=True)
    except ValueError:
        raise RowError("bad media entry", f"{uri[:40]}... is not valid base64. Encode the file again.") from None
