"""Local and `msc://` paths, and the small files that describe a dataset."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import yaml
from megatron.energon.epathlib import EPath

from megatron_patch.errors import UserError, did_you_mean

_PROTOCOL = re.compile(r"([a-z][a-z0-9+]*)://")
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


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


class _TextLoader(yaml.SafeLoader):
    """Scalars stay text, since YAML 1.1 reads 1e-3 as a string and a folder named 010 as eight."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def read_description(path: EPath) -> dict[str, Any]:
    """Plain values alone. Energon's own parser imports whatever module a file names."""
    try:
        content = path.read_bytes()
        value = json.loads(content) if path.name.endswith(".json") else yaml.load(content, _TextLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "in").split())
        raise UserError(f"{path} cannot be parsed: {cause}. Correct it, and save it as UTF-8.") from None
    return as_mapping(value, str(path))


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
