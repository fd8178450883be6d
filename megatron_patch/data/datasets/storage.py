"""Local and `msc://` paths, and the small files that describe a dataset."""

import itertools
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import yaml
from braceexpand import braceexpand

from megatron_patch.data.energon.internals import EPath
from megatron_patch.data.sources.row import MAX_NESTING, MAX_ROW_VALUES
from megatron_patch.errors import UserError, did_you_mean

_MAX_NAMES = 1_000_000
_RANGE = re.compile(r"\{-?(\d+)\.\.-?(\d+)")
_PROTOCOL = re.compile(r"([a-z][a-z0-9+]*)://")
_ENDLESS = (math.inf, math.inf)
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


class _TextLoader(yaml.SafeLoader):
    """Scalars stay text, since YAML 1.1 reads 1e-3 as a string and a folder named 010 as eight."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._extents: dict[yaml.Node, tuple[float, float]] = {}  # values and levels, with aliases written out

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Aliases let a few lines stand for billions of values, or for a list that holds itself."""
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:
            return node
        children = itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        inner = [] if isinstance(node, yaml.ScalarNode) else [self._extents.get(c, _ENDLESS) for c in children]
        values, levels = 1 + sum(count for count, _ in inner), 1 + max((depth for _, depth in inner), default=0)
        if values > MAX_ROW_VALUES or levels > MAX_NESTING:
            problem = f"it has more than {MAX_ROW_VALUES:,} values or {MAX_NESTING} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        self._extents[node] = values, levels
        return node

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
