"""The format of our shards: the marker that names its version, and the checksums beside each tar.

A `.crc` file has two little-endian CRC-32s for each sample, since records are read without their media. The first is
of its JSON. The second is of a text with a line for each other member, sorted by name, as in `image0.jpg 0a1b2c3d`.

`megatron_patch.json` holds the `format_version`, the `samples` in each split, any `parts` of a split with their
`repeats`, and the `checksums` of the `*.tar.crc` files.

In a sample's JSON, `kind` is `chat`, `vqa`, `document` or `regions`. A video has `members`, `container` (false for
frames), `width`, `height`, `frames` and `fps`. Shards have the lowest format that holds them, from 2. Format 2 adds,
where they are set, a name `{"text"}`, a box `{"image", "xyxy"}` or a point `{"image", "xy"}` among the parts, a turn's
`reasoning`, a video's `clip`, a meta file's `settings`, and the region fields (docs/regions.md). Format 3 adds a turn's
`context`, a video's `times` and a `bit_depth`. Format 4 adds `tools`, the role `tool`, a turn's `calls` and `weight`, a
change of weight `{"factor"}` among the parts, and the kind `pair`. Its marker has `kinds`: for each split, the first
row of each kind.
"""

import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from megatron_patch.errors import UserError

FORMAT_VERSION = 4  #: the newest; each earlier one is a subset, and shards get the lowest that their records need
MARKER_NAME = "megatron_patch.json"
META = ".nv-meta"  #: Energon's folder
_META_FILES = ("index.sqlite", "index.uuid", "split.yaml", "dataset.yaml", ".info.json")
REJECTED_NAME = "rejected.jsonl"
MEDIA_LIST = "media_files.jsonl"  #: in a run's own shards: the files that their media came from
RECORD_MEMBER = "json"  #: a sample is KEY.json, and KEY.<member> for each member that the record names
COMPRESSED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
SPLITS = ("train", "val", "test")
CHECKSUM_SUFFIX = ".crc"  #: beside the tar, which stays as any WebDataset reader expects it
CHECKSUMS = struct.Struct("<II")


@dataclass
class SplitPart:
    """One of the datasets that lie one after another in a split: from a meta file, or an official test set."""

    name: str
    samples: int = 0  #: each is stored once
    repeats: int = 1  #: how often a pass trains on each


def read_marker(root: Path) -> dict[str, Any] | None:
    """The marker's content, or None if the folder has none."""
    path = root / MARKER_NAME
    if not path.is_file():
        return None
    try:
        marker = json.loads(path.read_bytes())
        is_newer = marker["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Copy the dataset again, or shard it again.") from None
    if is_newer:
        raise UserError(
            f"{root} has shard format {marker['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade megatron-patch, or shard the annotations again."
        )
    return marker


def listed_parts(marker: Mapping[str, Any], split: str, samples: int) -> list[SplitPart]:
    """Empty if the split is one dataset. Raises ValueError unless they account for its samples."""
    parts = [SplitPart(**entry) for entry in marker.get("parts", {}).get(split, ())]
    numbers = [number for part in parts for number in (part.samples, part.repeats)]
    are_counts = all(type(number) is int and number >= 1 for number in numbers)
    if parts and not (are_counts and sum(part.samples for part in parts) == samples):
        raise ValueError(f"the parts in {MARKER_NAME} do not add up to the {samples} samples of the split")
    return parts


def write_marker(
    root: Path,
    version: int,
    samples: Mapping[str, int],
    parts: Mapping[str, Sequence[SplitPart]],
    checksums: Mapping[str, int],
    kinds: Mapping[str, Mapping[str, str]],
) -> None:
    marker: dict[str, Any] = {
        "format_version": version,
        "samples": {split: count for split, count in samples.items() if count or split != "test"},
        "checksums": checksums,
    }
    if parts:
        marker["parts"] = {split: list(map(asdict, listed)) for split, listed in parts.items()}
    if version >= 4:  # runs have stored a digest of the earlier markers
        marker["kinds"] = kinds
    (root / MARKER_NAME).write_text(json.dumps(marker, indent=2) + "\n")


def media_checksum(members: Mapping[str, int]) -> int:
    """One checksum from each member's name and CRC-32."""
    return zlib.crc32("".join(f"{name} {crc:08x}\n" for name, crc in sorted(members.items())).encode())


def written_paths(root: Path) -> set[Path]:
    """All that `write_dataset` may have put in a folder."""
    shards = (read_marker(root) or {}).get("checksums", ())
    names = [shard + suffix for shard in shards for suffix in ("", ".idx", CHECKSUM_SUFFIX)]
    names += [MARKER_NAME, REJECTED_NAME, MEDIA_LIST, META, *(f"{META}/{name}" for name in _META_FILES)]
    return {root / name for name in names}
