"""The shards that a run makes for itself of the annotations that it is given, and whether they are up to date."""

import hashlib
import heapq
import itertools
import json
import logging
import os
import shutil
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.hub import dataset_at, open_dataset_repository
from megatron_patch.config.data import READING_KEYS
from megatron_patch.config.keys import as_typed
from megatron_patch.data.checks import require_training_rows
from megatron_patch.data.datasets.mixture import Member
from megatron_patch.data.finding.address import Address
from megatron_patch.data.finding.opening import open_sources
from megatron_patch.data.listing import Listed, holds_annotations
from megatron_patch.data.shards.format import MEDIA_LIST, SPLITS, read_marker, written_paths
from megatron_patch.data.shards.media import digest_of, digest_of_frames
from megatron_patch.data.shards.report import is_failed_run
from megatron_patch.data.shards.samples import SampleMaker, ShardJob
from megatron_patch.data.shards.tars import MediaFile
from megatron_patch.data.shards.write import write_dataset
from megatron_patch.data.sources.media_files import frames_in
from megatron_patch.data.sources.reading import Reading
from megatron_patch.data.sources.row import RowError, Source
from megatron_patch.errors import UserError
from megatron_patch.files import discard_folder, staged_folder, staging_path

logger = logging.getLogger(__name__)

#: What the shards were made from, as JSON. `path` is as it was typed, and `identity` is the digests of the annotations
#: followed by the validation fraction. Early releases stored no more. `file` is the absolute path, and `content`
#: identifies the shards themselves. `reading` has the keys and the endings of the path that chose or shaped the rows;
#: shards without it ignored the splits that files and rows name. `commit` is that of a hub dataset. Without
#: `distinct_names`, the records of files of one name have the same source.
Stamp = dict[str, Any]

_OTHER_DATA = "This run cannot resume on other data: {}. Change it back, or use a new run.dir."


def run_dataset(
    listed: Listed,
    shards: Path,
    before: Stamp | None,
    note: Callable[[Stamp | None], None],
    resuming: bool,
    origin: Stamp | None = None,
) -> Member:
    """The dataset as it lies, or the folder `shards` with its rows. `before` is what `note` was last given for it.

    `origin` is that of a run which this one branches from. The same rows then stay held out.
    """
    if current := current_shards(listed, shards, before, resuming):
        return current
    address, place = _pinned(listed, before), shards.resolve()
    is_unstated = bool(resuming and before and "reading" not in before)
    sources = listed.sources(address)
    if not is_unstated:
        require_training_rows(listed, sources)
    stamp: Stamp = {"path": listed.address.place, "identity": _identity(listed, sources)}
    stamp |= {"commit": open_dataset_repository(address.place)[0].commit} if address.on_hub else {}
    stamp |= {"file": str(_absolute(Path(address.place)))} | ({} if is_unstated else {"reading": _reading(listed)})
    is_first = not resuming and _is_vacant(place)
    fresh = place if is_first else staging_path(place)
    is_early = bool(resuming and before and "content" not in before)
    earlier = before if resuming else origin
    if earlier and earlier["identity"] != stamp["identity"]:
        earlier = None
    if earlier and ("content" not in earlier or earlier.get("by_row")):
        stamp["by_row"] = True  # as the release that began the run split them
    if not earlier or "distinct_names" in earlier:  # the fingerprint, and so the place in the data, covers the names
        stamp["distinct_names"] = True
    try:
        report = write_dataset(
            [address],
            fresh,
            val_fraction=listed.val_fraction,
            reading=Reading.of(listed.config),
            split_by_row="by_row" in stamp,
            stated_splits=not is_unstated,
            distinct_names="distinct_names" in stamp,
            lists_media=True,
            keeps_rejections=is_first,
        )
        stamp["content"] = content_of(fresh)
        same_samples = (None, stamp["content"], content_of(fresh, format_version=1))  # which earlier releases wrote
        if resuming and before and before.get("content") not in same_samples:
            cause = f"{shards} is gone, and the media or the rows of {address.place} are not as they were"
            if is_unstated:
                raise UserError(
                    f"This run cannot resume: {cause}, or this release reads them otherwise. "
                    "Restore the shards, or branch off with run.from and a new run.dir."
                )
            raise UserError(_OTHER_DATA.format(cause))
        if not is_first:
            shutil.rmtree(place, ignore_errors=True)  # `current_shards` found nothing in it that the run did not write
        note(before if is_early else stamp)
        fresh.rename(place)
    finally:
        if not is_first:
            discard_folder(fresh)
    logger.info(listed.describe(report))
    if origin and not resuming and "reading" not in origin and (report.val or report.test) and report.names_splits:
        logger.warning(
            "warning: the origin ignored these splits, so it may have trained on rows that are now held out."
        )
    return listed.member(str(shards))


def current_shards(listed: Listed, shards: Path, before: Stamp | None, resuming: bool) -> Member | None:
    """None if `run_dataset` has to shard first. It refuses alike, and writes nothing."""
    address = listed.address
    is_gone = bool(before and _is_gone(address, before) and not _is_vacant(shards))
    if not is_gone and not holds_annotations(address):
        return listed.member()
    if before is None and resuming and not listed.validates:
        raise UserError(_OTHER_DATA.format(f"it did not begin on the annotations {listed.written}"))
    if before:
        change = _change(listed, shards, before, is_gone, resuming)
        if change and (resuming or (is_gone and not address.on_hub)):
            raise UserError(_OTHER_DATA.format(change))
        if not change and not _is_vacant(shards):
            return listed.member(str(shards))
    _require_replaceable(shards, before, Path(address.place))
    return None


def can_take_over(listed: Listed, shards: Path, stamp: Stamp | None) -> bool:
    """Whether a branch can go on with its origin's `shards`, of which `stamp` tells."""
    if not stamp or _is_vacant(shards):
        return False
    address = listed.address
    is_gone = _is_gone(address, stamp)
    if not is_gone and (address.on_hub or "commit" in stamp or not holds_annotations(address)):
        return False
    try:  # while the annotations are there, another media root or splits that were ignored are reason to shard again
        change = _change(listed, shards, stamp, is_gone, resuming=is_gone and not address.on_hub)
    except UserError as error:
        change = str(error).rstrip(".")
    if change and is_gone and not address.on_hub:
        logger.warning("warning: %s is gone, and %s cannot stand in for it: %s.", address.place, shards, change)
    return not change


def take_over(
    listed: Listed, shards: Path, before: Stamp | None, note: Callable[[Stamp], None], theirs: Path, origin: Stamp
) -> Member:
    """Fills `shards` with the files of `theirs`, so that the branch stands alone."""
    stamp = origin | {"path": listed.address.place}  # `file` stays, since the list of media goes with it
    if before != stamp or _is_vacant(shards) or content_of(shards) != content_of(theirs):
        _require_replaceable(shards, before, Path(listed.address.place))
        shutil.rmtree(shards.resolve(), ignore_errors=True)
        note(stamp)
        with staged_folder(shards) as staging:
            for file in filter(Path.is_file, theirs.rglob("*")):
                _link_or_copy(file, staging / file.relative_to(theirs))
    logger.info("%s: its shards are those of %s.", listed.written, theirs.parent)
    if "reading" not in stamp:
        logger.warning("warning: they were made without regard to any splits that its files or rows name.")
    return listed.member(str(shards))


def _link_or_copy(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(file.resolve())
    except OSError:  # other storage, or one without links
        shutil.copyfile(file, target)


def _is_gone(address: Address, before: Stamp) -> bool:
    """The hub is not asked again: a run keeps the commit that it began with."""
    is_absent = address.on_hub or not (os.path.lexists(address.place) or holds_annotations(address))
    return is_absent and _names_the_same(address.place, before)


def _pinned(listed: Listed, before: Stamp | None) -> Address:
    address = listed.to_read()
    if before and "commit" in before and before["path"] == address.place:
        return replace(address, place=dataset_at(address.place, before["commit"]))
    return address


def _reading(listed: Listed) -> dict[str, Any]:
    address = listed.address
    keys = {f"data.{name}": getattr(listed.config, name) for name in (*READING_KEYS, "bit_depth")}
    endings = {"#N": address.rows, "#config": address.config, "#split": address.split, "#as": address.used_as}
    return {name: value for name, value in (keys | endings).items() if value}


def _change(listed: Listed, shards: Path, before: Stamp, is_gone: bool, resuming: bool) -> str | None:
    """Why the shards are not those of the data as it is now."""
    source = Path(listed.address.place)
    if listed.val_fraction != before["identity"][-1]:
        return f"data.val_fraction changed since {source} was sharded, from {before['identity'][-1]}"
    if not resuming and "reading" not in before:
        return f"{source} was sharded without regard to its splits"
    was, now = before.get("reading", {}), _reading(listed)
    for name in sorted((was.keys() | now.keys()) - ({"data.media_root"} if resuming else set())):  # media may move
        if was.get(name) != now.get(name):
            return f"{name} changed since {listed.address.place} was sharded, from {as_typed(was.get(name))}"
    if not is_gone and _identity(listed, listed.sources(_pinned(listed, before))) != before["identity"]:
        return f"{listed.address.place} changed since it was sharded, or is other data, or a file of it changed"
    if _is_vacant(shards):
        return None
    if "content" in before and content_of(shards) != before["content"]:
        return f"{shards} is not what this run wrote there"
    changed = None
    if "file" in before and (shards / MEDIA_LIST).exists():
        was_in, is_in = (each if source.is_dir() else each.parent for each in (Path(before["file"]), _absolute(source)))
        changed = _changed_in_list(shards, was_in, was_in if is_gone else is_in)
    elif not is_gone:
        sources = open_sources([source])
        changed = _changed_in_rows(shards, sources, SampleMaker(sources))
    return f"{changed} changed since {source} was sharded" if changed else None


def _require_replaceable(shards: Path, before: Stamp | None, source: Path) -> None:
    if _absolute(source).is_relative_to(shards.resolve()):
        raise UserError(f"{source} lies in {shards}, where the run writes its shards. Move it, or change run.dir.")
    if _is_vacant(shards):
        return
    if not (before and (shards / MEDIA_LIST).exists() and before.get("content", "") == content_of(shards)):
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


def _identity(listed: Listed, sources: Sequence[Source]) -> list[str | float]:
    """It may use up the sources' rows."""
    address = listed.address
    files = dict.fromkeys(file for each in sources for file in (each.path, *each.companions))
    if address.is_file:
        return [*map(_digest, dict.fromkeys([Path(address.place), *files])), listed.val_fraction]
    names = [(source.plain_name if source.path.is_file() else "", source.usual_split) for source in sources]
    digest = hashlib.sha256(ascii(names).encode())
    for source in sources:
        for row in source.rows if source.path.is_dir() else ():  # a folder of media
            digest.update(ascii(row.content).encode())
    for file in filter(Path.is_file, files):
        digest.update(_digest(file).encode())
    return [digest.hexdigest(), listed.val_fraction]


def content_of(shards: Path, **instead: int) -> str:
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
        for number, row in source.numbered():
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
