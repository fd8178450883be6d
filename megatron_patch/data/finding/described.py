"""What a dataset says of its own files: in its card's `configs`, or in the `state.json` of `save_to_disk`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import yaml
from wcmatch import glob

from megatron_patch.data.finding.address import Address
from megatron_patch.data.sources.fields import as_list
from megatron_patch.data.sources.row import Stated
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS, split_called, split_named, strictest
from megatron_patch.errors import UserError
from megatron_patch.files import read_json

type Described = dict[str, str | None]  #: by file, the name of its split
type Fetch = Callable[[str], Path]
CARD = "README.md"
_CARD_LEVELS = 4
_DEFAULT = "default"


def saved_files(names: Sequence[str], fetch: Fetch) -> Described:
    """Other Arrow files beside them are caches."""
    files: Described = {}
    for state in (name for name in names if name.rpartition("/")[2] == "state.json"):
        folder, stored = PurePath(state).parent, read_json(fetch(state))
        in_dict = folder.name and str(folder.with_name("dataset_dict.json")) in names
        with suppress(KeyError, TypeError):  # it is somebody else's
            split = folder.name if in_dict else stored["_split"]
            if not in_dict and split_called(split) not in HELD_OUT_SPLITS:  # any slice of train goes on saying that
                split = None
            files |= {str(folder / entry["filename"]): split for entry in stored["_data_files"]}
    if missing := files.keys() - set(names):
        raise UserError(f"The saved dataset lacks {min(missing)}. Copy or save it again.")
    return files


def carded_files(address: Address, names: Sequence[str], fetch: Fetch) -> Described:
    """Those of one config. Without a card, a config is a folder."""
    configs = _configs(fetch(CARD)) if CARD in names else {}
    if address.config and not configs:
        tops = {name.partition("/")[0] for name in names if "/" in name}
        configs = {top: [(f"{glob.escape(top)}/**", None)] for top in sorted(tops)}
    if address.config or len(configs) > 1:
        if (wanted := address.config or _DEFAULT) not in configs:
            remedy = "Choose one with #config=NAME." if configs else "Leave out #config."
            raise UserError(f"{address.place} has the configs [{', '.join(configs)}]. {remedy}")
        configs = {wanted: configs[wanted]}
    files: Described = {}
    patterns = [pattern for config in configs.values() for pattern in config]
    for pattern, split in sorted(patterns, key=lambda each: split_called(each[1]) in HELD_OUT_SPLITS):  # the last wins
        if not (matches := glob.globfilter(names, pattern, flags=glob.GLOBSTAR)):
            raise UserError(f"{address.place} lacks {pattern}, which its card lists. Fetch it, or name the files.")
        files |= {name: None if name in files and is_metadata(name) else split for name in matches}
    return files


def is_metadata(name: str) -> bool:
    """Of an image folder."""
    return name.rpartition("/")[2].lower() in ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")


class Cards:
    """What the cards above a file say of it, for a file that was not chosen through its card."""

    def __init__(self) -> None:
        self._patterns: dict[Path, list[tuple[str, str | None]]] = {}

    def split_of(self, file: Path) -> Stated | None:
        file, stated = file.absolute(), []
        for folder in file.parents[:_CARD_LEVELS]:
            for pattern, split in self._in(folder):
                if split and glob.globmatch(file.relative_to(folder), pattern, flags=glob.GLOBSTAR):
                    stated.append(split_named(split, f"as the split {split}"))
        is_shared = is_metadata(file.name) and len(set(stated)) > 1  # its rows go by their images
        return None if is_shared else strictest(*stated)

    def _in(self, folder: Path) -> list[tuple[str, str | None]]:
        if folder not in self._patterns:
            self._patterns[folder] = []
            with suppress(UserError, OSError):  # it may be about something else
                self._patterns[folder] = [each for config in _configs(folder / CARD).values() for each in config]
        return self._patterns[folder]


def _configs(card: Path) -> dict[str, list[tuple[str, str | None]]]:
    """Each one's patterns, with the names of their splits."""
    if b"configs:" not in card.read_bytes():
        return {}
    from huggingface_hub import metadata_load

    configs = {}
    try:
        for config in (metadata_load(card) or {}).get("configs") or ():
            configs[str(config.get("config_name", _DEFAULT))] = patterns = list(_patterns(config))
            if config.get("default"):
                configs[_DEFAULT] = patterns
    except (yaml.YAMLError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"The `configs` of {card} cannot be read ({error}). Name the files to read.") from None
    return configs


def _patterns(config: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    folder = config.get("data_dir") or "."
    for listed in as_list(config.get("data_files") or "**"):
        entry = listed if isinstance(listed, dict) else {"path": listed}
        for path in as_list(entry["path"]):
            yield os.path.normpath(f"{folder}/{path}"), str(entry.get("split") or "") or None
