"""Local and `msc://` paths, and the small files that describe a dataset."""

import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from megatron_patch.data.energon.internals import EPath
from megatron_patch.errors import UserError, did_you_mean
from megatron_patch.files import read_json, read_yaml

_MAX_NAMES = 1_000_000
_RANGE = re.compile(r"\{-?(\d+)\.\.-?(\d+)")
_PROTOCOL = re.compile(r"([a-z][a-z0-9+]*)://")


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
    try:
        path = EPath(text)
        path.is_file()  # so that a store that refuses us is reported here
    except Exception as error:  # each provider has its own types
        raise UserError(
            f"Cannot open {text}: {error}. Check the profile in the Multi-Storage Client's configuration (MSC_CONFIG)."
        ) from None
    return path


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
