"""Refuses data keys that have no effect, and datasets that cannot be meant as they are listed."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from megatron_patch.config.data import READING_KEYS, DataConfig
from megatron_patch.data.finding.address import Address
from megatron_patch.data.finding.folders import files_at, lasting_name
from megatron_patch.data.listing import Listed, holds_annotations, listed_in
from megatron_patch.data.sources.row import Source
from megatron_patch.data.sources.splits import HELD_OUT_SPLITS, splits_of_tars
from megatron_patch.errors import UserError

logger = logging.getLogger(__name__)


def check_keys(config: DataConfig) -> None:
    """Refuses those that would have no effect. What is gone may be annotations that a run has sharded."""
    if config.val_fraction and config.val_paths:
        raise UserError("data.val_path replaces the validation rows that data.val_fraction holds out. Remove one.")
    places = [each.address for each in listed_in(config)]
    given = [name for name in ("val_fraction", *READING_KEYS) if getattr(config, name)]
    if given and all(os.path.exists(each.place) and not holds_annotations(each) for each in places):  # noqa: PTH110
        option = f"--{given[0].replace('_', '-')}"
        raise UserError(
            f"data.{given[0]} is for annotations, but {places[0].place} is a dataset with splits of its own. "
            f"Remove the key, or shard again with {option}."
        )


def check_new_run(everything: Sequence[Listed]) -> None:
    """Refuses a file that two entries bring, and warns of files that a folder of tars does not."""
    brought: dict[Path, Listed] = {}
    for listed in (each for each in everything if not each.validates):
        if not holds_annotations(listed.address):
            _check_tars(listed, [each.address for each in everything if each.validates])
        elif len(listed.config.paths) > 1 and not listed.address.split:
            for file in {lasting_name(source.path) for source in listed.sources()}:
                if (other := brought.setdefault(file, listed)) is not listed:
                    raise UserError(f"{other.written} and {listed.written} both bring {file.name}. Leave one out.")


def _check_tars(listed: Listed, held_out: Sequence[Address]) -> None:
    if "://" in listed.address.place or listed.address.is_file:
        return
    held_out = [each for each in held_out if "://" not in each.place]
    root, names = files_at(listed.address)
    tars = splits_of_tars(root, (name for name in names if name.endswith(".tar")))
    trained = {lasting_name(root / name) for name, split in tars.items() if split == "train"}
    for other in held_out if trained else ():
        other_root, others = (Path(), [other.place]) if other.is_file else files_at(other)
        if both := trained.intersection(lasting_name(other_root / name) for name in others):
            raise UserError(f"{min(both)} of data.val_path would also train, in {root}. Put val into its name.")
    stems = {name.removesuffix(".tar") for name in tars}  # img2dataset keeps a table beside each tar
    tables = [
        name for name in names if name.endswith((".jsonl", ".csv", ".parquet")) and name.rpartition(".")[0] not in stems
    ]
    if tars and tables:
        logger.warning("Only the tars in %s are read, and not %s. To train on such files, name them.", root, tables[0])


def require_training_rows(listed: Listed, sources: Sequence[Source]) -> None:
    """Before hours go into shards that the run would then refuse."""
    if listed.validates or len(listed.config.paths) > 1:
        return
    if all(source.usual_split in HELD_OUT_SPLITS for source in sources):
        why = sources[0].split.why if sources[0].split and not listed.address.used_as else "as asked"
        raise UserError(
            f"{listed.written} has no rows to train on: they are all held out, {why}. "
            f"To train on them anyway, write data.path={listed.written}#as=train."
        )
