"""From the addresses that a user gives to the sources that they bring."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron_patch.data.finding.address import Address
from megatron_patch.data.finding.folders import Folder, in_real_folder, media_sources, open_folder
from megatron_patch.data.sources.inputs import file_sources
from megatron_patch.data.sources.reading import AS_THEY_ARE, Reading
from megatron_patch.data.sources.row import Row, Source
from megatron_patch.data.sources.splits import split_of_file
from megatron_patch.errors import UserError, did_you_mean


def open_sources(
    inputs: Sequence[str | Path | Address], reading: Reading = AS_THEY_ARE, as_kind: str | None = None
) -> list[Source]:
    """The inputs in order, with files that belong together joined, and a meta file replaced by those that it lists."""
    sources = partial(_sources, list(map(Address.of, inputs)), reading, as_kind)

    def reread(place: int) -> Iterator[Row]:
        return sources()[place].rows

    return [replace(source, reread=partial(reread, place)) for place, source in enumerate(sources())]


def _sources(addresses: Sequence[Address], reading: Reading, as_kind: str | None) -> list[Source]:
    if not addresses:
        raise UserError("Give at least one annotation file.")
    files = [Path(address.place) for address in addresses if address.is_file]
    _require_distinct_files(files)
    of_files, brought = file_sources(files, reading, as_kind), list(files)
    sources: list[Source] = []
    for address in addresses:
        if address.is_file and address.config:
            raise UserError(f"{address.place} is a file, which has no configs. Leave out #config.")
        if address.is_file:
            path = Path(address.place)
            own = [replace(each, split=each.split or split_of_file(path)) for each in of_files[path]]
        else:
            folder = open_folder(address)
            brought += [folder.root / name for name in folder.files if name not in folder.media]
            own = _folder_sources(folder, address.on_hub, reading, as_kind)
        sources += _taken(address, own) if own else ()
    _require_distinct_files(brought)
    return sources


def _folder_sources(folder: Folder, is_downloaded: bool, reading: Reading, as_kind: str | None) -> list[Source]:
    if folder.media.issuperset(folder.files):
        sources = media_sources(folder)
    else:
        splits = {folder.root / name: split for name, split in folder.files.items()}
        found = file_sources(list(splits), reading, as_kind, folder.root if is_downloaded else None)
        sources = [replace(each, split=each.split or splits[path]) for path, some in found.items() for each in some]
        sources = [source for source in sources if source.listed_as] or sources  # a meta file says which ones count
    if folder.left_out:
        sources[0].left_out[f"files not read, such as {folder.root / folder.left_out[0]}"] += len(folder.left_out)
    return [replace(source, folder=folder.root, is_downloaded=is_downloaded) for source in sources]


def _taken(address: Address, sources: list[Source]) -> list[Source]:
    allowances: dict[object, Iterator[int]] = defaultdict(lambda: iter(range(address.rows or 0)))

    def first_rows(source: Source) -> Iterator[Row]:
        left = allowances[address.used_as or source.usual_split, source.listed_as]  # shared by the files of a split
        return (row for row, _ in zip(source.rows, left, strict=False))

    return [
        replace(source, rows=first_rows(source) if address.rows else source.rows, used_as=address.used_as)
        for source in address.select(sources, lambda source: source.split)
    ]


def _require_distinct_files(inputs: Sequence[Path]) -> None:
    seen = set()
    for path in inputs:
        if not path.exists():
            beside = [file.name for file in path.parent.glob(f"*{path.suffix}")]
            raise UserError(f"The annotation file {path} does not exist.{did_you_mean(path.name, beside)}")
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        if (real := in_real_folder(path)) in seen:
            raise UserError(f"{path} is given twice. Give it once; a metadataset can repeat a dataset.")
        seen.add(real)
