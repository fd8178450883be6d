"""Energon's paths, local or `msc://`, and its datasets' metadata. No module that it names is imported or run."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from megatron_patch.data.datasets.sample_types import PAI, SAMPLE_TYPES, is_field_access, read_by_suffix
from megatron_patch.data.datasets.store import open_address
from megatron_patch.data.datasets.tar_files import Shard, Stored, TarFiles
from megatron_patch.data.energon.internals import EPath, ShardInfo
from megatron_patch.data.shards.format import MARKER_NAME, META, listed_parts, read_marker
from megatron_patch.data.waiting import StorageError
from megatron_patch.errors import UserError, did_you_mean
from megatron_patch.files import read_json, read_yaml

_CLASS_KEYS = ("__module__", "__class__")
_DATASET_KEYS = (*_CLASS_KEYS, "sample_type", "field_map", "subflavors", "subflavor", "part_filter")
_KNOWN_PACKAGES = ("megatron.energon", "megatron_patch.data")
_AGAIN = "Copy, prepare or shard the dataset again."
_MAX_NAMES = 1_000_000
_RANGE = re.compile(r"\{-?(\d+)\.\.-?(\d+)")
_PROTOCOL = re.compile(r"([a-z][a-z0-9+]*)://")


def is_energon_dataset(root: EPath) -> bool:
    names = (MARKER_NAME, *(f"{META}/{name}" for name in (".info.json", ".info.yaml", "split.yaml", "dataset.yaml")))
    return any((root / name).is_file() for name in names)


def energon_split(root: EPath, split: str, dataset_config: str | None, split_config: str | None) -> Stored:
    """The two configs name other files in the metadata folder, as in a metadataset."""
    marker = read_marker(root)
    shards, excluded = _shards(root, split, split_config)
    stored = Stored(root.name, root, shards, None, excluded=excluded)
    if marker is None:
        return _described(stored, root / META / (dataset_config or "dataset.yaml"))
    if dataset_config:
        raise UserError(f"`dataset_config` cannot be honoured for {root}, whose shards describe themselves. Remove it.")
    try:
        parts = listed_parts(marker, split, sum(shard.count for shard in shards))
        kinds = {} if split_config else dict(marker.get("kinds", {}).get(split, {}))
        return replace(stored, shards=with_checksums(shards, marker), parts=parts, kinds=kinds)
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"The metadata of {root} is damaged or was edited: {error}. {_AGAIN}") from None


def with_checksums(shards: Sequence[Shard], marker: Mapping[str, Any]) -> list[Shard]:
    return [replace(shard, checksum=marker.get("checksums", {}).get(shard.name)) for shard in shards]


def require_samples(shards: Sequence[Shard | ShardInfo]) -> None:
    for shard in shards:
        if shard.count == 0:
            raise UserError(
                f"Energon found no samples in {shard.path}, as happens when a tar is damaged. Replace it and prepare "
                f"the dataset again, or list {shard.name} under `exclude` in {META}/split.yaml."
            )


def _shards(root: EPath, split: str, split_config: str | None) -> tuple[list[Shard], frozenset[str]]:
    def first(*names: str) -> dict[str, Any]:
        paths = [root / META / name for name in names]
        return read_description(next((path for path in paths if path.is_file()), paths[0]))

    try:
        counts = first(".info.json", ".info.yaml")["shard_counts"]
        splits = first(split_config) if split_config else first("split.yaml", "split.json")
        require_known_keys(splits, ("split_parts", "exclude"), "its list of splits")
        excluded = frozenset(_expanded(splits.get("exclude")))
        names = [name for name in _expanded(splits["split_parts"].get(split)) if name not in excluded]
        shards = [Shard(name, root / name, root / name, int(counts[name])) for name in names]
    except StorageError:
        raise
    except (UserError, KeyError, TypeError, ValueError, AttributeError) as error:
        cause = str(error) if isinstance(error, UserError) else repr(error)
        raise UserError(f"The metadata of {root} is damaged: {cause.rstrip('.')}. {_AGAIN}") from None
    require_samples(shards)
    return shards, excluded - counts.keys()


def _expanded(patterns: Any) -> list[str]:
    if not isinstance(patterns or [], list):
        raise UserError(f"{patterns!r} must be a list")
    return [name for pattern in patterns or [] for name in expand_braces(pattern)]


def _described(stored: Stored, path: EPath) -> Stored:
    if not path.is_file():
        raise UserError(f"{path} is missing, so nothing says what the samples are. Finish `energon prepare`.")
    config = read_description(path)
    if "sample_loader" in config:
        raise UserError(
            f"{path}: `sample_loader` is a script, which a dataset may not run. Describe the samples with a "
            "`field_map`, or as a CrudeWebdataset to have them read by their files' suffixes."
        )
    require_known_keys(config, _DATASET_KEYS, str(path))
    if config.get("part_filter"):
        raise UserError(f"{path}: `part_filter` cannot be honoured. Name the files to read in a `field_map`.")
    stored = replace(stored, subflavors=as_mapping(config.get("subflavors") or {}, f"{path}: subflavors"))
    kind = _class_name(config, path).removesuffix("Sample").removesuffix("Webdataset")
    if kind == "Crude" and "field_map" not in config:
        return read_by_suffix(stored, TarFiles(stored).sampled_names())
    if kind not in SAMPLE_TYPES:
        raise UserError(
            f"{path}: samples of the type {_class_name(config, path)} cannot be trained on. The types read are "
            f"{', '.join(f'{name}Sample' for name in SAMPLE_TYPES)}, and CrudeWebdataset without a field_map."
        )
    sample_type = SAMPLE_TYPES[kind]
    field_map = as_mapping(config.get("field_map"), f"{path}: field_map")
    require_known_keys(field_map, sample_type.required + sample_type.optional, f"{path}: field_map")
    for field in (*sample_type.required, *field_map):
        if not is_field_access(field_map.get(field)):
            raise UserError(f"{path}: field_map must say where `{field}` is, such as jpg or json[{field}].")
    settings = f"{kind} {sorted(field_map.items())}"
    return replace(stored, read=partial(sample_type.read, field_map), settings=settings, is_pai=sample_type is PAI)


def _class_name(config: dict[str, Any], path: EPath) -> str:
    """A class of the same name in another package could read the files differently."""
    named = [config] if config.keys() & _CLASS_KEYS else []
    if "sample_type" in config:
        named.append(as_mapping(config["sample_type"], f"{path}: sample_type"))
        require_known_keys(named[-1], _CLASS_KEYS, f"{path}: sample_type")
    for each in named:
        if not f"{each.get('__module__')}.".startswith(tuple(f"{package}." for package in _KNOWN_PACKAGES)):
            raise UserError(
                f"{path}: `__module__: {each.get('__module__')}` names code, which a dataset may not run. "
                "Describe the samples with a type from megatron.energon."
            )
    if not named:
        raise UserError(f"{path} has no `sample_type`. Add one, or run `energon prepare` again.")
    return str(named[-1].get("__class__"))


def resolve(written: str | Path, base: EPath | None = None) -> EPath:
    """A relative path starts from `base`, or else from the working folder."""
    text = str(written)
    protocol = _PROTOCOL.match(text)
    if protocol is None:
        path = Path(text).expanduser()
        return base / text if base and not path.is_absolute() else EPath(path.resolve())
    if protocol[1] != "msc":
        raise UserError(
            f"{text} cannot be read as a {protocol[0]} address. Give a local path, or add a profile to the "
            "Multi-Storage Client's configuration and write msc://PROFILE/PATH."
        )
    return open_address(text)


def expand_braces(pattern: str) -> list[str]:
    too_many = UserError(f"{pattern} stands for more than {_MAX_NAMES:,} names. Narrow it.")
    try:
        # braceexpand lists a whole range before it yields a name.
        if any(abs(int(last) - int(first)) >= _MAX_NAMES for first, last in _RANGE.findall(pattern)):
            raise too_many
        names = list(itertools.islice(braceexpand(pattern), _MAX_NAMES + 1))
    except ValueError:
        raise UserError(f"The braces in {pattern} do not match. Write them as in {{000..127}}.") from None
    if len(names) > _MAX_NAMES:
        raise too_many
    return names


def read_description(path: EPath) -> dict[str, Any]:
    """Plain values alone. Energon's own parser imports whatever module a file names."""
    return read_json(path) if path.name.endswith(".json") else as_mapping(read_yaml(path), str(path))


def as_mapping(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{where} must hold keys with values. Check its indentation.")
    return {str(key): item for key, item in value.items()}


def require_known_keys(mapping: dict[str, Any], known: Collection[str], where: str) -> None:
    for key in mapping:
        if key in ("__module__", "__class__", "__function__") and key not in known:
            raise UserError(f"{where}: `{key}` names code, which a dataset may not run. Remove it.")
        if key not in known:
            remedy = did_you_mean(key, known) or f" The keys read here are {', '.join(known)}."
            raise UserError(f"{where}: `{key}` cannot be honoured.{remedy}")
