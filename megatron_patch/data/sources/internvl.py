"""InternVL's meta files, which list annotation files with a media root for each."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_patch.data.sources.fields import is_empty, show
from megatron_patch.errors import UserError

_REPEATS = ("repeat_time", "sample_ratio")


def is_meta(found: dict[str, Any]) -> bool:
    return bool(found) and all(isinstance(e, dict) and isinstance(e.get("annotation"), str) for e in found.values())


def listed_files(path: Path, found: dict[str, Any], roots: Sequence[Path]) -> Iterator[tuple[Path, Path | None]]:
    """Yields each annotation file with its media root."""
    bases = [*roots, path.parent, Path.cwd()]
    for name, entry in found.items():
        for key, value in entry.items():
            if key in _REPEATS and not is_empty(value) and value not in (1, "1"):
                raise UserError(
                    f"{path}: `{name}` has {key} {show(value)}, but shards hold each row once. "
                    "Set it to 1, or shard that file alone and give it `repetitions` in an Energon metadataset."
                )
            if key not in (*_REPEATS, "annotation", "root", "media_root", "length") and value:
                raise UserError(f"{path}: `{name}` sets {key}, which shards cannot record. Remove it.")
        base = next((base for base in bases if (base / entry["annotation"]).is_file()), None)
        if base is None:
            raise UserError(
                f"{path}: the annotation file of `{name}`, {entry['annotation']}, does not exist. "
                "Give the folder that its path starts from with --media-root."
            )
        root = entry.get("root") or entry.get("media_root")
        yield base / entry["annotation"], base / root if isinstance(root, str) else None
