"""Finds the files of a dataset in a folder, or by a pattern, as Hugging Face lays them out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from wcmatch import glob

from megatron_patch.data.sources import tables
from megatron_patch.data.sources.address import Address
from megatron_patch.data.sources.described import Fetch, carded_files, saved_files
from megatron_patch.data.sources.draft import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from megatron_patch.data.sources.json_files import open_text, parse_row
from megatron_patch.data.sources.row import MAX_ROW_SIZE, Row, RowError, Source
from megatron_patch.data.sources.splits import UNCLEAR, Stated, split_called, split_of_file
from megatron_patch.errors import UserError

_PATTERNS = glob.GLOBSTAR | glob.BRACE
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
_ROW_SUFFIXES = (".json", ".jsonl", ".ndjson", *tables.SUFFIXES)
_NOT_DATA = (
    *("readme", "license", "licence", "changelog", "requirements", "rejected.jsonl", "config.json", "state.json"),
    *("dataset_info.json", "dataset_infos.json", "dataset_dict.json"),
)
#: A folder with one of these holds shards, a run or a model.
_OUTPUT_MARKS = {"megatron_patch.json", ".nv-meta", "run.json", "tokenizer_config.json", "adapter_config.json"}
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


def suffix_of(name: str | PurePath) -> str:
    return os.path.splitext(str(name).lower().removesuffix(".gz"))[1]  # noqa: PTH122 (ten times as fast)


def list_files(place: str) -> tuple[Path, list[str]]:
    """A folder, or the one that a pattern starts from, and the files that are meant, by their paths from there."""
    root = Path(place)
    while not os.path.lexists(root) and glob.is_magic(str(root), flags=_PATTERNS):
        root = root.parent
    pattern = str(Path(place).relative_to(root))
    matches = [root / name for name in glob.glob(pattern, flags=_PATTERNS, root_dir=root, limit=0)]
    files = (file for match in matches for file in (_walk(match) if match.is_dir() else [match]))
    return root, sorted({os.path.relpath(file, root) for file in files})


def _walk(top: Path) -> Iterator[str]:
    seen = set()
    for parent, folders, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(parent)) in seen or _OUTPUT_MARKS.intersection([*folders, *names]):
            folders[:] = names[:] = []
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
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
        root, names = list_files(address.place)
        return _chosen(address, root, names, root.joinpath, "")
    from megatron_patch.checkpoint.hub import open_dataset_repository  # it imports torch

    repository, within = open_dataset_repository(address.place)
    folder = _chosen(address, repository.folder, repository.files, repository.fetch, within)
    is_image_folder = all(name in folder.media or is_metadata(name) for name in folder.files)
    near = tuple({name[: name.rfind("/") + 1] for name in folder.files}) if is_image_folder else ("",)
    beside = {name.rpartition(".")[0] + suffix for name in folder.files for suffix in (".txt", ".json")}
    wanted = (name for name in repository.files if name in beside or (name in folder.media and name.startswith(near)))
    repository.fetch_all({*folder.files, *wanted})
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
    described = saved_files(names, fetch) or carded_files(address, names, fetch, every_config=bool(within))
    if within:
        usable = glob.globfilter(usable, [within, f"{within}/**"], flags=_PATTERNS)
    if described.keys() & usable:  # a card may list only the images of an image folder
        above = {str(folder) for name in described.keys() & media for folder in PurePath(name).parents}
        usable = [n for n in usable if n in described or (is_metadata(n) and str(PurePath(n).parent) in above)]
    chosen = _with_rows([name for name in usable if name in media or not _is_generated(root / name)], media)
    if not chosen:
        raise UserError(
            f"{address.place} holds no JSON, JSON Lines, CSV, TSV, Parquet, Arrow, text, image or video file to read. "
            "Unpack any archives. A dataset's script is never run; on the hub, try @refs/convert/parquet."
        )
    files = {name: _stated(root, name, described.get(name), name in media) for name in chosen}
    left_out = [] if chosen[0] in media else [n for n in usable if suffix_of(n) in _ROW_SUFFIXES and n not in files]
    if address.without:
        files = {
            name: files[name]
            for name in files
            if (root / name).parent.resolve() / Path(name).name not in address.without
        }
        if not files:
            raise UserError(f"data.val_path takes every file of {address.place}. Give it other ones, or leave it out.")
    return Folder(root, dict(address.select(list(files.items()), lambda file: file[1])), left_out, media)


def _stated(root: Path, name: str, described: str | None, is_media: bool) -> Stated | None:
    if described:
        kind = split_called(described)
        return Stated(kind if kind and kind != UNCLEAR else "train", f"as the split {described}", described)
    # In train/test_tube/1.jpg, the first folder is a split and the second a class.
    first = next(filter(split_called, PurePath(name).parent.parts), None) if is_media else None
    return split_of_file(root / first / "file" if first else root / name, root)


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower().startswith("metadata.")


def _with_rows(names: list[str], media: frozenset[str]) -> list[str]:
    """An image folder's metadata; or else annotation files; or else the media themselves; or else texts."""
    stems = {name.rpartition(".")[0] for name in media}
    annotations = [
        name for name in names if suffix_of(name) in _ROW_SUFFIXES and name.removesuffix(".json") not in stems
    ]
    annotations = (list(filter(is_metadata, annotations)) if media else []) or annotations
    first: dict[str, str] = {}
    for name in annotations:
        if (other := first.setdefault(name.lower().removesuffix(".gz").rpartition(".")[0], name)) != name:
            raise UserError(f"{other} and {name} may hold the same rows. Name the files to read, or give a pattern.")
    return annotations or [name for name in names if name in media] or names


def media_sources(folder: Folder) -> list[Source]:
    """Each file is a row, with its folder's name as its `label`, and a .txt or .json file of its own name."""
    by_split = defaultdict(list)
    for name, split in folder.files.items():
        by_split[split].append(name)
    return [
        Source(folder.root, _media_rows(folder.root, names), media_root=folder.root, split=split)
        for split, names in by_split.items()
    ]


def _media_rows(root: Path, names: list[str]) -> Iterator[Row]:
    for number, name in enumerate(names, 1):
        fields = {"id": name, "image" if suffix_of(name) in IMAGE_SUFFIXES else "video": name}
        if not split_called(label := PurePath(name).parent.name) or name.count("/") > 1:
            fields["label"] = label
        try:
            if text := _text_of((root / name).with_suffix(".txt")):
                fields["caption"] = text
            if text := _text_of((root / name).with_suffix(".json")):
                fields |= parse_row(text)
            yield Row(fields, len(text), number / len(names))
        except (RowError, TypeError, ValueError) as error:
            yield Row(RowError("bad JSON beside media", f"that of {name} is no object: {error}"), 0, 0.0, id=name)


def _text_of(path: Path) -> str:
    if not path.is_file():
        return ""
    with open_text(path) as (file, _):
        return file.read(MAX_ROW_SIZE + 1).rstrip("\n")
