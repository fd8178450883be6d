"""The files that a run's own shards were made from, and whether they still hold what the shards hold."""

import heapq
import itertools
import json
import os
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from megatron_patch.data.shards.format import MEDIA_LIST, SPLITS
from megatron_patch.data.shards.samples import SampleMaker, Task, digest_of, digest_of_frames
from megatron_patch.data.shards.tars import MediaFile
from megatron_patch.data.sources.media_files import frames_in
from megatron_patch.data.sources.row import RowError, Source
from megatron_patch.errors import UserError


def changed_in_list(shards: Path, was_in: Path, is_in: Path) -> Path | None:
    """The first listed file that has other bytes now. The annotations were in one folder, and may be in another."""
    with (shards / MEDIA_LIST).open("rb") as listing:
        for line, _ in itertools.groupby(listing):  # rows about one image are mostly neighbours
            try:
                *facts, digest = json.loads(line)
                listed = MediaFile(*facts)
            except (ValueError, TypeError):
                raise UserError(f"{shards / MEDIA_LIST} is damaged. Remove {shards} to have it made again.") from None
            path = Path(listed.path)
            if is_in != was_in and os.path.exists(moved := is_in / os.path.relpath(path, was_in)):  # noqa: PTH110
                path = moved
            with suppress(OSError, RowError):  # it is gone, and the shards have their copy
                if MediaFile.at(path) != listed and _digest_now(path).hex() != digest:
                    return path
    return None


def changed_in_rows(shards: Path, sources: Sequence[Source], maker: SampleMaker) -> Path | None:
    """The same for shards without a list: every file that the rows name is compared with its copy."""
    copies = heapq.merge(*(_stored_media(shards, split) for split in SPLITS))
    last, stored = "", dict[str, bytes]()
    for index, source in enumerate(sources):
        for number, row in enumerate(source.rows, 1):
            for key, files in maker.named_files(Task(index, number, row)):
                while last < key:
                    last, stored = next(copies, ("~", {}))
                for stem, path in files.items() if last == key else ():  # a rejected row has no copy
                    with suppress(OSError):
                        if digest_of(path.read_bytes()) != stored.get(stem):
                            return path
    return None


def _digest_now(path: Path) -> bytes:
    return digest_of_frames(frames_in(path)) if path.is_dir() else digest_of(path.read_bytes())


def _stored_media(shards: Path, split: str) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Each sample's key, and the digests of its members by their names without a suffix."""
    for path in sorted(shards.glob(f"{split}-{'[0-9]' * 6}.tar")):
        try:
            with tarfile.open(path, "r:") as tar:
                for key, members in itertools.groupby(tar, lambda member: member.name.partition(".")[0]):
                    contents = ((member.name.split(".")[1], tar.extractfile(member)) for member in members)
                    yield key, {stem: digest_of(content.read()) for stem, content in contents if content}
        except (tarfile.TarError, IndexError) as error:
            raise UserError(f"{path} is damaged ({error}). Remove {shards} to have it made again.") from None
