"""From `data.path` to a dataset."""

import itertools
import logging
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial

from megatron_patch.config.data import DataConfig
from megatron_patch.data.datasets.base import Dataset, Head, RepeatedBlend, Subset, WeightedBlend, spaced_indices
from megatron_patch.data.datasets.energon import energon_split, is_energon_dataset, resolve
from megatron_patch.data.datasets.foreign import JSON_SUFFIXES, Files, ReadSample, decode_file, suffix_of
from megatron_patch.data.datasets.metadataset import Entry, is_metadataset, read_metadataset
from megatron_patch.data.datasets.mixture import Data, Member, Mixture
from megatron_patch.data.datasets.raw import find_tars
from megatron_patch.data.datasets.tar_files import Stored
from megatron_patch.data.datasets.tars import (
    SWAP,
    TarDataset,
    colours_unknown,
    format_of,
    nothing_to_swap,
    swaps_red_blue,
)
from megatron_patch.data.shards.format import SPLITS, SplitPart
from megatron_patch.data.skips import Skip
from megatron_patch.data.sources.draft import Draft
from megatron_patch.data.sources.fields import Fields
from megatron_patch.data.sources.row import RowError
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS, split_called
from megatron_patch.errors import UserError

logger = logging.getLogger(__name__)

_SAMPLES_TRIED = 32


def require_dataset(data: Data, split: str, keys: DataConfig | None = None, *, to_inspect: bool = False) -> Dataset:
    dataset = open_dataset(data, split, keys, to_inspect=to_inspect)
    if dataset is None:
        raise _empty(data, split)
    return dataset


class EmptySplit(UserError):
    pass


def _empty(data: object, split: str) -> UserError:
    remedy = {
        "train": "Its rows are all held out. To train on them anyway, use `shard --split train`, or add #as=train to "
        "the path of annotations or tars, or #split=NAME#as=train to that of shards.",
        "val": "Shard it with --val-fraction.",
        "test": "Shard annotations that hold some; `shard --split test` overrides a dataset's official splits.",
    }
    return EmptySplit(f"The {split} split of {data} is empty: it has no samples. {remedy[split]}")


def open_dataset(data: Data, split: str, keys: DataConfig | None = None, *, to_inspect: bool = False) -> Dataset | None:
    """None if the split is empty. Of the `keys` it reads swap_red_blue, bit_depth and, for training, resampling.

    Pai-Megatron-Patch's shards that do not say their colours need the first, unless they are opened `to_inspect`.
    """
    keys = keys or DataConfig()
    if split not in SPLITS:
        raise UserError(f"There is no split {split!r}. Choose from {', '.join(SPLITS)}.")
    if isinstance(data, Dataset):
        return data
    mixture = data if isinstance(data, Mixture) else Mixture((Member(str(data), str(data)),))
    resampling = keys.resampling and split == "train"
    opener = _Opener(keys.swap_red_blue, resampling, to_inspect, keys.bit_depth, mixture.stated_splits)
    members = mixture.validation if split == "val" and mixture.validation else mixture.members
    found = {member: dataset for member in members if (dataset := opener.member(member, split)) is not None}
    if not found:
        return None
    if split == "train" and (idle := [member for member in members if member not in found]):
        if idle[0].weight:
            raise _empty(idle[0].name, split)
        logger.warning("%s has no training rows, only held-out ones.", ", ".join(member.name for member in idle))
    if keys.swap_red_blue and split == "train" and not opener.has_pai:
        raise nothing_to_swap(data)
    if members is mixture.members and len(members) == 1:
        return found[members[0]]
    if split == "train" and members[0].weight:
        weights = [Fraction(str(member.weight)) for member in found]
        return WeightedBlend(str(data), {member.name: dataset for member, dataset in found.items()}, weights)
    parts: dict[str, Dataset] = {}
    for member, dataset in found.items():
        own = {"": dataset} if split == "train" else dataset.parts()
        parts |= {f"{member.name}/{name}" if len(own) > 1 else member.name: part for name, part in own.items()}
    return RepeatedBlend(str(data), parts, list(map(len, parts.values())))


def member_fingerprint(member: Member, swap_red_blue: bool | None, stated_splits: bool) -> str | None:
    """Of its training samples, or else of its validation samples."""
    opener = _Opener(swap_red_blue, False, False, None, stated_splits)
    found = (opener.member(member, split) for split in ("train", "val"))
    return next((dataset.fingerprint() for dataset in found if dataset is not None), None)


@dataclass
class _Opener:
    swap_red_blue: bool | None
    resampling: bool
    to_inspect: bool
    bit_depth: int | None
    stated_splits: bool
    has_pai: bool = False

    def member(self, member: Member, split: str) -> Dataset | None:
        """What it gives to a split of the mixture."""
        takes_any = member.trains_on_any or not self.stated_splits or (self.to_inspect and split == "train")
        trains = split == "train" and not (takes_any or member.used_as)
        found = (self._split(member.path, own, trains, takes_any) for own in member.splits_for(split))
        dataset = next((each for each in found if each is not None), None)
        if dataset and split == "train" and member.estimated_scale > 1:
            return Head(dataset, round(len(dataset) * member.estimated_scale))
        return Head(dataset, member.rows) if dataset and member.rows and member.rows < len(dataset) else dataset

    def _split(self, data: str, split: str, trains: bool, takes_any: bool) -> Dataset | None:
        """What `trains` may hold no sample that is marked as held out. With `takes_any`, held-out tars may train."""
        path = resolve(data)
        entries = read_metadataset(path, split) if is_metadataset(path) else [Entry(path, split)]
        parts: dict[str, Dataset] = {}
        for entry in entries:
            try:
                stored = self._find(entry, trains and entry.split == "train", takes_any)
                if self.resampling and (entry.measure or not stored.parts):
                    raise UserError(
                        f"data.resampling is for a meta file or its shards, which {data} is not. "
                        "Remove the key; a metadataset takes a `weight` for each dataset."
                    )
                dataset = _open(stored, entry, self.swap_red_blue, self.resampling, self.to_inspect, self.bit_depth)
            except UserError as error:
                raise UserError(f"{entry.where}: {error}" if entry.where else str(error)) from None
            if dataset is None:
                return None
            self.has_pai |= stored.is_pai
            parts[_free_name(dataset.name, parts)] = dataset
        if not entries or entries[0].measure is None:
            return next(iter(parts.values()), None)
        if entries[0].measure == "weight":
            return WeightedBlend(path.name, parts, [entry.amount for entry in entries])
        return RepeatedBlend(path.name, parts, list(map(_samples_per_pass, entries, parts.values())))

    def _find(self, entry: Entry, trains: bool, takes_any: bool) -> Stored:
        if entry.path.is_dir() and is_energon_dataset(entry.path):
            stored = energon_split(entry.path, entry.split, entry.dataset_config, entry.split_config)
        else:
            tars = find_tars(entry.path)
            if entry.dataset_config or entry.split_config:
                raise UserError(
                    f"`dataset_config` and `split_config` need Energon's metadata, which {entry.path} lacks."
                )
            splits = tars.splits() if self.stated_splits else tars.early_splits()
            if "train" not in splits.values() and trains and entry.where:
                raise UserError(f"The tars of {entry.path} are held out by name. Rename them, or add #as=train.")
            # A blend takes tars to validate on from their train split.
            if "train" not in splits.values() and (entry.where or takes_any):
                splits = dict.fromkeys(splits, "train")
            stored = tars.stored(entry.split, splits)
        return replace(stored, read=partial(_unless_held_out, stored.read)) if trains and stored.read else stored


def _unless_held_out(read: ReadSample, key: str, files: Files) -> Sequence[Draft]:
    """Tars that are read in place cannot be divided by their rows."""
    for name, content in files.items():
        if suffix_of(name) in JSON_SUFFIXES and b'"split"' in content.lower():
            row = decode_file(name, content)
            split = split_called(Fields(row, "its JSON").take("split")) if isinstance(row, dict) else None
            if split in HELD_OUT_SPLITS:
                raise RowError("held out", f"its `split` marks it for {split}")
    return read(key, files)


def held_out_split(data: Data, keys: DataConfig | None = None) -> str | None:
    """val if it has samples, or else test."""
    return next((name for name in HELD_OUT_SPLITS if open_dataset(data, name, keys) is not None), None)


def _free_name(name: str, taken: Container[str]) -> str:
    numbered = (f"{name} ({number})" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _open(
    stored: Stored, entry: Entry, swap_red_blue: bool | None, resampling: bool, to_inspect: bool, bit_depth: int | None
) -> Dataset | None:
    if not any(shard.count for shard in stored.shards):
        if entry.where:
            raise UserError(f"{entry.path} has no samples in its {entry.split} split. Set `split_part`, or remove it.")
        return None
    subflavors = {**stored.subflavors, **entry.subflavors}
    if others := sorted(subflavors.keys() - {SWAP}):
        logger.warning("The subflavors %s of %s have no effect.", ", ".join(others), stored.root)
    if (swap := swaps_red_blue(stored.root, stored.is_pai, subflavors, swap_red_blue)) is None:
        if not to_inspect:
            raise colours_unknown(stored.root)
        logger.warning("The page shows %s in both readings. To train on it, set data.%s.", stored.root, SWAP)
    tars = TarDataset(stored, format_of(stored, swap, bit_depth))
    if stored.read:
        _require_readable(tars, stored)
    if entry.subset is None:
        return _in_parts(tars, stored.parts, resampling) if stored.parts else tars
    if any(part.repeats > 1 for part in stored.parts):
        raise UserError(f"A `subset` cannot be taken of {entry.path}, whose meta file repeats datasets. Remove one.")
    try:
        indices = range(*entry.subset.compute_subset(len(tars)))
    except AssertionError:
        indices = range(0)
    if not indices:
        raise UserError(f"The `subset` is empty or ends beyond the {len(tars):,} samples of {entry.path}. Change it.")
    return Subset(tars, indices)


def _in_parts(whole: Dataset, listed: Sequence[SplitPart], resampling: bool) -> Dataset:
    parts: dict[str, Dataset] = {}
    start = 0
    for part in listed:
        parts[_free_name(str(part.name), parts)] = Subset(whole, range(start, start + part.samples), part.repeats)
        start += part.samples
    sizes = list(map(len, parts.values()))
    if resampling:
        return WeightedBlend(whole.name, parts, [Fraction(math.sqrt(size)) for size in sizes])
    return RepeatedBlend(whole.name, parts, sizes)


def _require_readable(dataset: Dataset, stored: Stored) -> None:
    """In a blend, a small dataset of which nothing can be read would stay below the limit on skips."""
    failures: list[str] = []
    for index in spaced_indices(_SAMPLES_TRIED, len(dataset)):
        try:
            dataset.record(index)
        except Skip as skip:
            if skip.reason not in ("excluded", "held_out"):
                failures.append(skip.detail)
        else:
            return
    if failures:
        raise UserError(
            f"None of the {len(failures)} samples tried in {stored.root} can be read. The first: {failures[0]}. "
            "Correct the samples, or the field_map that describes them."
        )


def _samples_per_pass(entry: Entry, dataset: Dataset) -> int:
    samples = math.floor(entry.amount * len(dataset))
    if samples == 0:
        raise UserError(f"{entry.where}: so few repetitions of {len(dataset)} samples give none. Raise them.")
    return samples
