"""The shards that a run makes for itself when `data.path` is an annotation file, and whether they are up to date."""

import hashlib
import heapq
import itertools
import json
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_patch.config.data import DataConfig
from megatron_patch.data.shards.format import MEDIA_LIST, SPLITS, read_marker, written_paths
from megatron_patch.data.shards.media import digest_of, digest_of_frames
from megatron_patch.data.shards.report import is_failed_run
from megatron_patch.data.shards.samples import SampleMaker, ShardJob
from megatron_patch.data.shards.tars import MediaFile
from megatron_patch.data.shards.write import is_annotation_file, write_dataset
from megatron_patch.data.sources.inputs import open_sources
from megatron_patch.data.sources.media_files import frames_in
from megatron_patch.data.sources.row import RowError, Source
from megatron_patch.errors import UserError
from megatron_patch.files import staging_path

#: What the shards were made from, as JSON. `path` is as it was typed, and `identity` is the digests of the annotations
#: followed by the validation fraction. Early releases stored no more. `file` is the absolute path, and `content`
#: identifies the shards themselves.
Stamp = dict[str, Any]

_OTHER_DATA = "This run cannot resume on other data: {}. Change it back, or use a new run.dir."


def run_dataset(
    config: DataConfig,
    shards: Path,
    before: Stamp | None,
    note: Callable[[Stamp | None], None],
    resuming: bool,
    origin: Stamp | None = None,
) -> str:
    """`data.path`, or the folder `shards` with its rows. `before` is what `note` was last given in this run.

    `origin` is that of a run which this one branches from. The same rows then stay held out.
    """
    if current := current_shards(config, shards, before, resuming):
        return current
    assert config.path is not None
    source, place = Path(config.path), shards.resolve()
    stamp: Stamp = {"path": config.path, "file": str(_absolute(source)), "identity": _identity(source, config)}
    is_first = not resuming and _is_vacant(place)
    fresh = place if is_first else staging_path(place)
    is_early = bool(resuming and before and "content" not in before)
    earlier = before if resuming else origin
    if earlier and earlier["identity"] == stamp["identity"] and ("content" not in earlier or earlier.get("by_row")):
        stamp["by_row"] = True  # as the release that began the run split them
    try:
        report = write_dataset(
            [source],
            fresh,
            val_fraction=config.val_fraction,
            split_by_row="by_row" in stamp,
            lists_media=True,
            keeps_rejections=is_first,
        )
        stamp["content"] = _content(fresh)
        same_samples = (None, stamp["content"], _content(fresh, format_version=1))  # which earlier releases wrote
        if resuming and before and before.get("content") not in same_samples:
            raise UserError(_OTHER_DATA.format(f"{shards} is gone, and the media of {source} are not as they were"))
        if not is_first:
            shutil.rmtree(place, ignore_errors=True)  # `current_shards` found nothing in it that the run did not write
        note(before if is_early else stamp)
        fresh.rename(place)
    finally:
        if not is_first:
            shutil.rmtree(fresh, ignore_errors=True)
    print(report.summary(), flush=True)
    return str(shards)


def current_shards(config: DataConfig, shards: Path, before: Stamp | None, resuming: bool) -> str | None:
    """The dataset to train on, or None if `run_dataset` has to shard first. It refuses alike, and writes nothing."""
    assert config.path is not None
    source = Path(config.path)
    is_gone = bool(before and _names_the_same(config.path, before) and not source.exists() and not _is_vacant(shards))
    if not is_gone and not is_annotation_file(config.path):
        return config.path
    if before is None and resuming:
        raise UserError(_OTHER_DATA.format(f"it began on a dataset, and data.path is now the annotation file {source}"))
    if before:
        change = _change(config, shards, before, is_gone)
        if change and (resuming or is_gone):
            raise UserError(_OTHER_DATA.format(change))
        if not change and not _is_vacant(shards):
            return str(shards)
    _require_replaceable(shards, before, source)
    return None


def _change(config: DataConfig, shards: Path, before: Stamp, is_gone: bool) -> str | None:
    """Why the shards are not those of the data as it is now."""
    source = Path(str(config.path))
    if config.val_fraction != before["identity"][-1]:
        return f"data.val_fraction changed since {source} was sharded, from {before['identity'][-1]}"
    if not is_gone and _identity(source, config) != before["identity"]:
        return f"{source} changed since it was sharded, or a file that goes with it did"
    if _is_vacant(shards):
        return None
    if "content" in before and _content(shards) != before["content"]:
        return f"{shards} is not what this run wrote there"
    changed = None
    if "file" in before and (shards / MEDIA_LIST).exists():
        was_in = Path(before["file"]).parent
        changed = _changed_in_list(shards, was_in, was_in if is_gone else _absolute(source).parent)
    elif not is_gone:
        sources = open_sources([source])
        changed = _changed_in_rows(shards, sources, SampleMaker(sources))
    return f"{changed} changed since {source} was sharded" if changed else None


def _require_replaceable(shards: Path, before: Stamp | None, source: Path) -> None:
    if _absolute(source).is_relative_to(shards.resolve()):
        raise UserError(f"{source} lies in {shards}, where the run writes its shards. Move it, or change run.dir.")
    if _is_vacant(shards):
        return
    if not (before and (shards / MEDIA_LIST).exists() and before.get("content", "") == _content(shards)):
        raise UserError(
            f"{shards} is in the way of the shards of {source}, and nothing shows that this run wrote it. "
            "Move it away, or choose another run.dir."
        )
    if others := sorted(set(shards.rglob("*")) - written_paths(shards)):
        raise UserError(
            f"{source} has to be sharded again, but {shards} holds {others[0].relative_to(shards)}, which this run "
            "did not write. Move that away, or choose another run.dir."
        )


def _is_vacant(shards: Path) -> bool:
    return not shards.exists() or (shards.is_dir() and not any(shards.iterdir())) or is_failed_run(shards)


def _names_the_same(path: str, before: Stamp) -> bool:
    return path == before["path"] or _absolute(Path(path)) == _absolute(Path(before.get("file") or before["path"]))


def _absolute(file: Path) -> Path:
    """A link to a file is not followed, since media are looked for beside the link."""
    return file.parent.resolve() / file.name


def _identity(source: Path, config: DataConfig) -> list[str | float]:
    listed = (file for each in open_sources([source]) for file in (each.path, *each.companions))
    return [*map(_digest, dict.fromkeys([source, *listed])), config.val_fraction]


def _content(shards: Path, **instead: int) -> str:
    """The marker's checksums cover every sample."""
    marker = read_marker(shards) or {}
    return hashlib.sha256(json.dumps(marker | instead).encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _changed_in_list(shards: Path, was_in: Path, is_in: Path) -> Path | None:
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


def _changed_in_rows(shards: Path, sources: Sequence[Source], maker: SampleMaker) -> Path | None:
    """The same for shards without a list: every file that the rows name is compared with its copy."""
    copies = heapq.merge(*(_stored_media(shards, split) for split in SPLITS))
    last, stored = "", dict[str, bytes]()
    for index, source in enumerate(sources):
        for number, row in enumerate(source.rows, 1):
            for key, files in maker.named_files(ShardJob(index, number, row)):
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
