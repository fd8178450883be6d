"""An Energon metadataset as a flat list of datasets. It is read as data, since Energon's parser imports modules."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal

from megatron_patch.data.datasets.energon import as_mapping, read_description, require_known_keys, resolve
from megatron_patch.data.energon.internals import DatasetSubset, EPath, Subset
from megatron_patch.data.sources.fields import show
from megatron_patch.errors import UserError

type Measure = Literal["weight", "repetitions"]

_LISTS: dict[str, Measure] = {"blend": "weight", "datasets": "weight", "blend_epochized": "repetitions"}
_MAX_DATASETS = 10_000
_SHUFFLING = "shuffle_over_epochs_multiplier"
_CONFIGS = ("dataset_config", "split_config")
_REFERENCE_KEYS = ("path", "split_part", "subset", "subflavors", "subflavor", *_CONFIGS, _SHUFFLING)
_REFUSED = {
    "join": "Write the joined samples into one dataset.",
    "joiner": "Write the joined samples into one dataset.",
    "aux": "Put the media into the shards, as `megatron-patch shard` does.",
}
_NUMBER = re.compile(r"\+?(\d[\d_]{0,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?")


@dataclass(frozen=True)
class Entry:
    """A dataset, with what all the levels above it ask for."""

    path: EPath
    split: str
    where: str = ""  #: the place that names it, for messages
    measure: Measure | None = None  #: None outside any blend
    amount: Fraction = Fraction(1)
    subset: DatasetSubset | None = None
    subflavors: dict[str, Any] = field(default_factory=dict)
    dataset_config: str | None = None
    split_config: str | None = None


def is_metadataset(path: EPath) -> bool:
    return path.name.lower().endswith((".yaml", ".yml"))


def read_metadataset(path: EPath, split: str) -> list[Entry]:
    """Empty if the file does not list the split."""
    entries = list(itertools.islice(_file_entries(Entry(path, split), ()), _MAX_DATASETS + 1))
    if len(entries) > _MAX_DATASETS:
        raise UserError(f"{path} blends more than {_MAX_DATASETS:,} datasets. Shard some of them together.")
    return entries


def _file_entries(outer: Entry, chain: tuple[EPath, ...]) -> Iterator[Entry]:
    path = outer.path
    if path in chain:
        raise UserError(f"{outer.where}: {path} includes itself. Remove the entry.")
    config = read_description(path)
    if "splits" not in config:
        raise UserError(f"{path} is not a metadataset: it has no `splits`. For one dataset, give its folder.")
    require_known_keys(config, ("__module__", "__class__", "splits"), str(path))
    module, kind = config.get("__module__", "megatron.energon"), config.get("__class__", "Metadataset")
    if not f"{module}.".startswith("megatron.energon.") or kind not in ("Metadataset", "MetadatasetV2"):
        raise UserError(
            f"{path}: `__module__: {module}` with `__class__: {kind}` names code, which a dataset may not run. "
            "Use megatron.energon and MetadatasetV2."
        )
    splits = as_mapping(config["splits"], f"{path}: splits")
    if outer.split in splits:
        yield from _split_entries(splits[outer.split], f"{path}, split {outer.split}", outer, (*chain, path))
    elif chain or outer.split == "train":
        raise UserError(f"{path} has no split `{outer.split}`, only {', '.join(splits)}. Add it, or set `split_part`.")
    elif similar := [name for name in splits if name.lower().startswith(outer.split)]:
        raise UserError(f"{path}: the split `{similar[0]}` would not be used. Name it `{outer.split}`.")


def _split_entries(value: Any, where: str, outer: Entry, chain: tuple[EPath, ...]) -> Iterator[Entry]:
    node = as_mapping(value, where)
    key = next((key for key in _LISTS if key in node), None)
    if key is None:
        _check_keys(node, (*_REFERENCE_KEYS, *_LISTS), where)
        yield from _reference_entries(node, where, outer, chain)
        return
    _check_keys(node, (key, "subset"), where)
    measure = _LISTS[key]
    if outer.measure not in (None, measure):
        raise UserError(f"{where}: a blend by {measure} cannot be part of one by {outer.measure}. Use one kind.")
    if not isinstance(node[key], list) or not node[key]:
        raise UserError(f"{where}: `{key}` must list datasets, each starting with `- path:`.")
    items = {}
    for number, item in enumerate(node[key], 1):
        place = f"{where}, entry {number}"
        items[place] = as_mapping(item, place)
        _check_keys(items[place], (*_REFERENCE_KEYS, measure), place)
    amounts = {place: _number(item.get(measure, "1"), f"{place}: {measure}") for place, item in items.items()}
    if not any(amounts.values()):
        raise UserError(f"{where}: every entry has {measure} 0. Raise one.")
    scale = outer.amount / (sum(amounts.values()) if measure == "weight" else 1)
    inside = replace(outer, measure=measure, subset=_subset(node, where, outer.subset))
    for place, item in items.items():
        if amounts[place]:
            yield from _reference_entries(item, place, replace(inside, amount=scale * amounts[place]), chain)


def _reference_entries(node: dict[str, Any], where: str, outer: Entry, chain: tuple[EPath, ...]) -> Iterator[Entry]:
    for key in ("path", "split_part", *_CONFIGS):
        if not isinstance(node.get(key) or (None if key == "path" else ""), str):
            raise UserError(f"{where}: `{key}` must be a name, not {show(node.get(key))}.")
    if node.get(_SHUFFLING, "1") != "1":
        raise UserError(f"{where}: `{_SHUFFLING}` cannot be honoured: each pass is shuffled whole. Remove it.")
    entry = replace(
        outer,
        path=resolve(node["path"], chain[-1].parent),
        split=node.get("split_part") or outer.split,
        where=where,
        subset=_subset(node, where, outer.subset),
        # As in Energon, the outer level wins.
        subflavors=as_mapping(node.get("subflavors") or {}, f"{where}: subflavors") | outer.subflavors,
        dataset_config=node.get("dataset_config"),
        split_config=node.get("split_config"),
    )
    if not is_metadataset(entry.path):
        yield entry
    elif entry.dataset_config or entry.split_config:
        raise UserError(f"{where}: `dataset_config` and `split_config` apply to a dataset, not to a metadataset.")
    else:
        yield from _file_entries(entry, chain)


def _check_keys(node: dict[str, Any], known: tuple[str, ...], where: str) -> None:
    for key, remedy in _REFUSED.items():
        if key in node:
            raise UserError(f"{where}: `{key}` cannot be honoured. {remedy}")
    require_known_keys(node, known, where)


def _number(value: Any, where: str) -> Fraction:
    if not isinstance(value, str) or not _NUMBER.fullmatch(value.strip()):
        raise UserError(f"{where} is {show(value)}. Give a number that is not negative, such as 2 or 0.5.")
    return Fraction(value.replace("_", ""))


def _subset(node: dict[str, Any], where: str, outer: DatasetSubset | None) -> DatasetSubset | None:
    written = node.get("subset")
    if outer and outer.absolute_range:
        raise UserError(f"{where}: a `subset` above it counts samples, which only one dataset can. Use percentages.")
    if written is None:
        return outer
    bounds = written.get("range") if isinstance(written, dict) and len(written) == 1 else None
    text = ",".join(map(str, bounds)).replace(" ", "") if isinstance(bounds, list) else ""
    if match := re.fullmatch(r"(\d{1,18}),(\d{1,18}|end)", text):
        return Subset(range=(int(match[1]), "end" if match[2] == "end" else int(match[2]))).merge(outer)
    if match := re.fullmatch(r"(\d+\.?\d*)%,(?:(\d+\.?\d*)%|end)", text):
        start, end = match[1], match[2] or "100"
        if float(start) <= float(end) <= 100:
            return Subset(range=(f"{start}%", f"{end}%")).merge(outer)
    raise UserError(f"{where}: `subset` is {show(written)}. Write `range: [10%, 90%]`, `[0, 500]` or `[500, end]`.")
