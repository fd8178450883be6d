"""Finds the files of a dataset in a folder, or by a pattern, as Hugging Face lays them out."""

import os
import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path, PurePath

from wcmatch import glob

from megatron_patch.data.finding.address import HELD_OUT, Address
from megatron_patch.data.finding.described import CARD, Cards, Fetch, carded_files, is_metadata, saved_files
from megatron_patch.data.finding.image_folders import ImageFolder
from megatron_patch.data.sources import tables
from megatron_patch.data.sources.draft import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from megatron_patch.data.sources.inputs import OTHER_FORMATS, suffix_of
from megatron_patch.data.sources.row import Stated
from megatron_patch.data.sources.splits import split_called, split_named, split_of_file
from megatron_patch.errors import UserError

_PATTERNS = glob.GLOBSTAR | glob.BRACE
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", *tables.SUFFIXES)
_NOT_DATA = (
    *("readme", "license", "licence", "changelog", "requirements", "rejected.jsonl", "config.json", "state.json"),
    *("dataset_info.json", "dataset_infos.json", "dataset_dict.json"),
)
#: A folder with all of one of these holds shards, a model or a run.
_OUTPUT_MARKS = (
    *({name} for name in ("megatron_patch.json", ".nv-meta", "tokenizer_config.json", "adapter_config.json")),
    *({"run.json", name} for name in ("config.yaml", ".lock")),
)
#: How the summary and the predictions of `evaluate` begin.
EVALUATED = re.compile(
    rb'\{\n  "eval_loss": \S+\n  "eval_token_accuracy": |\{"model": ".*?", "step": \w+, "id": .*?, "dataset": "'
)


@dataclass
class Folder:
    root: Path
    files: dict[str, Stated | None]  #: those that give rows, by their path from the root
    left_out: list[str]  #: others that could
    media: frozenset[str]


def files_at(address: Address) -> tuple[Path, list[str]]:
    """A folder, or the one that a pattern starts from, and the files that are meant, by their paths from there."""
    if address.place not in address.listings:
        address.listings[address.place] = _list_files(address.place)
    return address.listings[address.place]


def _list_files(place: str) -> tuple[Path, list[str]]:
    root = Path(place)
    while not os.path.lexists(root) and glob.is_magic(str(root), flags=_PATTERNS):
        root = root.parent
    pattern = str(Path(place).relative_to(root))
    matches = [root / name for name in glob.glob(pattern, flags=_PATTERNS, root_dir=root, limit=0)]
    files = (file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
    return root, sorted({os.path.relpath(file, root) for file in files})


def _walk(top: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(top, followlinks=True):
        leads_back = os.path.islink(parent) and Path(parent).parent.resolve().is_relative_to(Path(parent).resolve())  # noqa: PTH114
        if leads_back or any(marks <= {*folders, *names} for marks in _OUTPUT_MARKS):
            folders[:] = names[:] = []
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        yield from (f"{parent}/{name}" for name in names if not name.startswith((".", "~$")))


def _is_generated(file: Path) -> bool:
    """By `generate` or `evaluate`. Their lines would pass for questions with answers."""
    if file.suffix not in (".json", ".jsonl") or not file.is_file():
        return False
    with file.open("rb") as opened:
        if EVALUATED.match(start := opened.read(2**16)):
            return True
    return file.suffix == ".jsonl" and b'"prompt_tokens"' in start and b'"answer_tokens"' in start


def could_give_rows(name: str) -> bool:
    file = name.rpartition("/")[2].lower()
    is_data = file not in _NOT_DATA and file.removesuffix(".md").removesuffix(".txt") not in _NOT_DATA
    return is_data and suffix_of(name) in (*_ROW_SUFFIXES, ".txt", ".md", *MEDIA_SUFFIXES)


def open_folder(address: Address) -> Folder:
    """Of a hub dataset, it downloads the files that give rows, and the media that those may name."""
    if not address.on_hub:
        root, names = files_at(address)
        return _chosen(address, root, names, root.joinpath, "")
    from megatron_patch.checkpoint.hub import open_dataset_repository  # it imports torch

    repository, within = open_dataset_repository(address.place)
    folder = _chosen(address, repository.folder, repository.files, repository.fetch, within)
    is_image_folder = all(name in folder.media or is_metadata(name) for name in folder.files)
    # An image folder's media lie beneath its files, so those of other splits are not needed.
    prefixes = tuple({name[: name.rfind("/") + 1] for name in folder.files}) if is_image_folder else ("",)
    media = {name for name in folder.media if name.startswith(prefixes)}
    captions = {name.rpartition(".")[0] + ".txt" for name in folder.files}.intersection(repository.files)
    repository.fetch_all({*folder.files, *media, *captions})
    return folder


def files_of(address: Address) -> list[Path]:
    """Those that give rows."""
    if address.is_file:
        return [Path(address.place)]
    folder = open_folder(address)
    return [folder.root / name for name in folder.files]


def _chosen(address: Address, root: Path, names: Sequence[str], fetch: Fetch, within: str) -> Folder:
    usable = list(filter(could_give_rows, names))
    media = frozenset(name for name in usable if suffix_of(name) in MEDIA_SUFFIXES)
    described = saved_files(names, fetch) or ({} if within else carded_files(address, names, fetch))
    if within:
        usable = glob.globfilter(usable, [within, f"{within}/**"], flags=_PATTERNS)
        if CARD in names:
            fetch(CARD)
    if described.keys() & usable:
        usable = _described_only(usable, described.keys(), media)
    chosen = _with_rows([name for name in usable if name in media or not _is_generated(root / name)], media)
    if not chosen:
        raise UserError(
            f"{address.place} holds no JSON, JSON Lines, CSV, TSV, Parquet, Arrow, text, image or video file to read. "
            "Unpack any archives. A dataset's script is never run; on the hub, try @refs/convert/parquet."
        )
    cards, images = Cards(), ImageFolder(root, media)

    def split_of(name: str) -> Stated | None:
        if split := described.get(name):
            return split_named(split, f"as the split {split}")
        return cards.split_of(root / name) or (
            images.split_of(name) if name in media else split_of_file(root / name, root)
        )

    splits = {name: split_of(name) for name in chosen}
    is_pattern = within or not (address.on_hub or root == Path(address.place))
    if not is_pattern and address.split in (None, HELD_OUT, "train") and chosen[0] not in media:
        chosen = _in_a_split(splits, fetch)
    unread = {name for name in usable if suffix_of(name) in _ROW_SUFFIXES and not media.issuperset(chosen)} - set(
        chosen
    )
    unread |= {name for name in names if suffix_of(name) in OTHER_FORMATS and not (described or within)}
    if address.without:
        chosen = [name for name in chosen if lasting_name(root / name) not in address.without]
        if not chosen:
            raise UserError(f"data.val_path takes every file of {address.place}. Give it other ones, or leave it out.")
    return Folder(root, {name: splits[name] for name in address.select(chosen, splits.get)}, sorted(unread), media)


def _in_a_split(splits: dict[str, Stated | None], fetch: Fetch) -> list[str]:
    """Beside a split for training, files such as all.jsonl may hold anything. A meta file says what the others are."""

    def is_known(stated: Stated | None) -> bool:
        return bool(stated and (stated.name is None or split_called(stated.name)))

    def may_be_meta(name: str) -> bool:
        with fetch(name).open("rb") as file:
            return b'"annotation"' in file.read(2**16).lower()

    if not any(stated and stated.split == "train" and is_known(stated) for stated in splits.values()):
        return list(splits)
    return [
        name for name, stated in splits.items() if is_known(stated) or (name.endswith(".json") and may_be_meta(name))
    ]


def lasting_name(file: Path) -> Path:
    """The same by any path, and at any commit. The file is not resolved: equal files of a download are links to one."""
    return Path(re.sub("/snapshots/[0-9a-f]{40}", "", str(file.parent.resolve()))) / file.name


def endings_of(parts: Sequence[str]) -> list[str]:
    """The last of a path's parts, then the last two, and so on."""
    return [str(PurePath(*parts[-count:])) for count in range(1, len(parts) + 1)]


def _described_only(names: list[str], described: Set[str], media: Set[str]) -> list[str]:
    """A card may list only the images of an image folder, so the metadata above them stay too."""
    above = {folder for name in described & media for folder in PurePath(name).parents}
    return [name for name in names if name in described or (is_metadata(name) and PurePath(name).parent in above)]


def _with_rows(names: list[str], media: frozenset[str]) -> list[str]:
    """An image folder's metadata; or else annotation files; or else the media themselves; or else texts."""
    of_media = {name.rpartition(".")[0] + ".json" for name in media}.intersection(names)
    annotations = [name for name in names if suffix_of(name) in _ROW_SUFFIXES and name not in of_media]
    if of_media and not annotations:
        raise UserError(f"A JSON file for each image, as {min(of_media)}, is not read. List them in a metadata.jsonl.")
    if media and any(map(is_metadata, annotations)):
        annotations = list(filter(is_metadata, annotations))
    first: dict[str, str] = {}
    for name in annotations:
        stem = name.lower().removesuffix(".gz").rpartition(".")[0]
        if (other := first.setdefault(stem, name)) != name:
            raise UserError(f"{other} and {name} may hold the same rows. Name the files to read, or give a pattern.")
    return annotations or [name for name in names if name in media] or names
