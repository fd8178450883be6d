"""From `data.path` to a dataset."""

import json
from collections.abc import Mapping
from pathlib import Path

from megatron.energon.epathlib import EPath
from megatron.energon.flavors.webdataset.empty_dataset_error import EmptyDatasetError
from megatron.energon.flavors.webdataset.metadata import WebdatasetMeta

from megatron_patch.data.datasets.base import Dataset
from megatron_patch.data.datasets.tars import TarDataset
from megatron_patch.data.record import Record
from megatron_patch.data.shards.format import RECORD_MEMBER, SPLITS, read_marker
from megatron_patch.data.skips import Skip
from megatron_patch.errors import UserError


def require_dataset(data: str | Path, split: str) -> Dataset:
    dataset = open_dataset(data, split)
    if dataset is None:
        remedy = "Shard it with --val-fraction." if split == "val" else "Shard annotations that hold some."
        raise UserError(f"The {split} split of {data} is empty: it has no samples. {remedy}")
    return dataset


def open_dataset(data: str | Path, split: str) -> Dataset | None:
    """None if the split is empty."""
    if split not in SPLITS:
        raise UserError(f"There is no split {split!r}. Choose from {', '.join(SPLITS)}.")
    root = Path(data).expanduser().absolute()
    if not root.exists():
        raise UserError(f"The dataset {data} does not exist. Check data.path.")
    if not root.is_dir() or read_marker(root) is None:
        raise UserError(f"{data} is not a folder of shards. Make one with `megatron-patch shard`.")
    try:
        meta = WebdatasetMeta.from_config(EPath(root), split_part=split)
    except EmptyDatasetError:
        return None
    except Exception as error:  # Energon's YAML parser and its checks raise many types
        raise UserError(f"The metadata of {data} is damaged ({error!r}). Copy or shard the dataset again.") from None
    if meta.sample_excludes:
        raise UserError(f"The split.yaml of {data} excludes single samples. Shard the dataset without them instead.")
    dataset = TarDataset(root.name, EPath(root), meta.shards, _stored_record, record_files={RECORD_MEMBER})
    dataset.check_shards()
    return dataset if len(dataset) else None


def _stored_record(key: str, files: Mapping[str, bytes]) -> tuple[Record, Mapping[str, bytes]]:
    try:
        return Record.from_json(json.loads(files[RECORD_MEMBER])), files
    except (KeyError, TypeError, ValueError) as error:
        raise Skip("bad_record", f"{key}.json is not a record ({error!r})") from None
