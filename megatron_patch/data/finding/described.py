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
from megatron_patch.data.sources.splits import split_called
from megatron_patch.errors import UserError
from megatron_patch.files import read_json

type Described = dict[str, str | None]  #: by file, the name of its split
type Fetch = Callable[[str], Path]
_DEFAULT = "default"


def saved_files(names: Sequence[str], fetch: Fetch) -> Described:
    """Other Arrow files beside them are caches."""
    files: Described = {}
    for state in (name for name in names if name.rpartition("/")[2] == "state.json"):
        folder, stored = PurePath(state).parent, read_json(fetch(state))
        in_dict = folder.name and str(folder.with_name("dataset_dict.json")) in names
        with suppress(KeyError, TypeError):  # it is somebody else's
            split = folder.name if in_dict else stored["_split"]
            if split == "train" and not in_dict:  # both halves of `train_test_split` go on saying that
                split = None
            files |= {str(folder / entry["filename"]): split for entry in stored["_data_files"]}
    if missing := files.keys() - set(names):
        raise UserError(f"The saved dataset lacks {min(missing)}. Copy or save it again.")
    return files


def carded_files(address: Address, names: Sequence[str], fetch: Fetch, every_config: bool) -> Described:
    """Without a card, a config is a folder."""
    configs = _configs(fetch("README.md")) if "README.md" in names else {}
    if address.config and not configs:
        tops = {name.partition("/")[0] for name in names if "/" in name} or {"none"}
        configs = {top: [(f"{glob.escape(top)}/**", None)] for top in sorted(tops)}
    if address.config or (len(configs) > 1 and not every_config):
        if (wanted := address.config or _DEFAULT) not in configs:
            raise UserError(f"{address.place} has the configs {', '.join(configs)}. Choose one with #config=NAME.")
        configs = {wanted: configs[wanted]}
    files: Described = {}
    patterns = [pattern for config in configs.values() for pattern in config]
    held_out_last = sorted(patterns, key=lambda each: split_called(each[1]) in ("val", "test"))  # so that it wins
    for pattern, split in held_out_last:
        if not (matches := glob.globfilter(names, pattern, flags=glob.GLOBSTAR)) and not every_config:
            raise UserError(f"{address.place} lacks {pattern}, which its card lists. Fetch it, or name the files.")
        files |= dict.fromkeys(matches, split)
    return files


def _configs(card: Path) -> dict[str, list[tuple[str, str | None]]]:
    """Each one's patterns, with the names of their splits."""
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
