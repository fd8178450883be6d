"""From the addresses that a user gives to the sources that they bring."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from megatron_patch.data.finding.address import HELD_OUT, Address
from megatron_patch.data.finding.described import Cards, is_metadata
from megatron_patch.data.finding.folders import Folder, endings_of, lasting_name, open_folder
from megatron_patch.data.finding.image_folders import ImageFolder, with_splits_of_images
from megatron_patch.data.sources.inputs import file_sources
from megatron_patch.data.sources.reading import AS_THEY_ARE, Reading
from megatron_patch.data.sources.row import Row, Source, Stated
from megatron_patch.data.sources.splits import own_fields, settle, split_of_file, split_of_row, strictest
from megatron_patch.errors import UserError, did_you_mean

OTHER_SPLITS = "rows of other splits, left out"
_NAMES_SHOWN = 5


def open_sources(
    inputs: Sequence[str | Path | Address], reading: Reading = AS_THEY_ARE, as_kind: str | None = None
) -> list[Source]:
    """The inputs in order, with files that belong together joined, and a meta file replaced by those that it lists."""
    sources = partial(_sources, list(map(Address.of, inputs)), reading, as_kind)

    def reread(place: int) -> Iterator[Row]:
        return sources()[place].rows

    return [replace(source, reread=partial(reread, place)) for place, source in enumerate(_told_apart(sources()))]


def _told_apart(sources: list[Source]) -> list[Source]:
    """Files of one name get as much of their path as no other has. A file that is listed twice keeps one name."""
    paths = [lasting_name(source.path) for source in sources]
    files: dict[str, set[Path]] = defaultdict(set)
    for source, path in zip(sources, paths, strict=True):
        files[source.plain_name].add(path)
    kept = {name for name, own in files.items() if len(own) == 1}
    uses = Counter(ending for path in set(paths) for ending in endings_of(path.parts[1:]))

    @cache
    def common_folder(name: str) -> str:
        return os.path.commonpath([path.parent for path in paths if path.name == name])

    def longer_name(source: Source, path: Path) -> str | None:
        if source.plain_name in kept:
            return None
        within = str(path.relative_to(common_folder(path.name)))  # that folder tells nothing, and may be renamed
        endings = endings_of(path.parts[1:])[source.plain_name.count("/") :]
        free = (each for each in endings if each not in kept and (uses[each] == 1 or len(each) >= len(within)))
        return next(free, within).encode(errors="replace").decode()

    return [replace(each, longer_name=longer_name(each, path)) for each, path in zip(sources, paths, strict=True)]


def _sources(addresses: Sequence[Address], reading: Reading, as_kind: str | None) -> list[Source]:
    if not addresses:
        raise UserError("Give at least one annotation file.")
    files = [Path(address.place) for address in addresses if address.is_file]
    _require_distinct_files(files)
    of_files, brought, cards = file_sources(files, reading, as_kind), list(files), Cards()
    sources: list[Source] = []
    for address in addresses:
        if address.is_file and address.config:
            raise UserError(f"{address.place} is a file, which has no configs. Leave out #config.")
        if address.is_file:
            path = Path(address.place)
            own = _placed(of_files[path], strictest(cards.split_of(path), split_of_file(path)))
        else:
            folder = open_folder(address)
            brought += [folder.root / name for name in folder.files]
            own = _folder_sources(folder, address.on_hub, reading, as_kind)
        own = [each for each in own if not (each.listed_as and lasting_name(each.path) in address.without)]
        sources += _taken(address, own, partial(_sources, [replace(address, rows=None, split=None)], reading, as_kind))
    _require_distinct_files(brought)
    return sources


def _folder_sources(folder: Folder, is_downloaded: bool, reading: Reading, as_kind: str | None) -> list[Source]:
    if folder.media.issuperset(folder.files):
        sources = ImageFolder(folder.root, folder.media).sources(folder.files)
    else:
        splits = {folder.root / name: split for name, split in folder.files.items()}
        found = file_sources(list(splits), reading, as_kind, folder.root if is_downloaded else None)
        sources = [each for path, some in found.items() for each in _placed(some, splits[path])]
        if listed := {lasting_name(source.path) for source in sources if source.listed_as}:  # it says which ones count
            others = [each.path for each in sources if lasting_name(each.path) not in listed]
            folder.left_out += [str(path.relative_to(folder.root)) for path in others]
            sources = [source for source in sources if source.listed_as]
    if folder.left_out:
        shown = ", ".join(folder.left_out[:_NAMES_SHOWN]) + ", ..." * (len(folder.left_out) > _NAMES_SHOWN)
        sources[0].left_out[f"files of {folder.root} that are not read ({shown})"] += len(folder.left_out)
    return [replace(source, folder=folder.root, is_downloaded=is_downloaded) for source in sources]


def _placed(sources: list[Source], of_file: Stated | None) -> list[Source]:
    placed = (replace(source, split=strictest(source.split, of_file)) for source in sources)
    return [with_splits_of_images(source) if is_metadata(source.path.name) else source for source in placed]


def _taken(address: Address, sources: list[Source], whole: Callable[[], list[Source]]) -> list[Source]:
    """What the endings of the address ask for. `whole` gives the sources afresh, for a look ahead."""
    sources = address.select(sources, lambda source: source.split)
    if address.split == HELD_OUT:
        is_named = any(source.usual_split != "train" for source in sources)
        marked = (_stated(source, row).split for source in (() if is_named else whole()) for row in source.rows)
        address = replace(
            address, split=min(set(marked).intersection(address.kinds), key=address.kinds.index, default=None)
        )
    taken: Counter[object] = Counter()  # shared by the files of a split

    def chosen(source: Source) -> Iterator[Row]:
        wanted = address.kinds[0] if address.kinds else source.usual_split
        for number, row in source.numbered():
            if taken[address.used_as or wanted, source.listed_as] == address.rows:
                return
            stated = _stated(source, row)
            if address.split and stated.name != address.split and stated.split not in address.kinds:
                source.left_out[OTHER_SPLITS] += 1
                continue
            key = address.used_as or (wanted if address.split else settle(stated, source.split).split), source.listed_as
            if taken[key] != address.rows:
                taken[key] += 1
                yield row._replace(number=number)

    chooses = address.rows or address.split
    return [replace(each, rows=chosen(each) if chooses else each.rows, used_as=address.used_as) for each in sources]


def _stated(source: Source, row: Row) -> Stated:
    """To be chosen by, a row's own word counts before its file's."""
    own = split_of_row(row, own_fields(row))
    if own and source.split and own.split == source.split.split:
        return source.split
    return settle(own, None) if own else settle(None, source.split)


def _require_distinct_files(inputs: Sequence[Path]) -> None:
    seen = set()
    for path in inputs:
        if not path.exists():
            beside = [file.name for file in path.parent.glob(f"*{path.suffix}")]
            raise UserError(f"The annotation file {path} does not exist.{did_you_mean(path.name, beside)}")
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        if (real := lasting_name(path)) in seen:
            raise UserError(f"{path} is given twice. Give it once; a metadataset can repeat a dataset.")
        seen.add(real)
