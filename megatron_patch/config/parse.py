"""A YAML recipe and `key=value` arguments to a validated Config."""

import csv
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from megatron_patch.config.data import DataConfig
from megatron_patch.config.keys import checked
from megatron_patch.config.schema import Config, all_keys
from megatron_patch.errors import UserError, did_you_mean
from megatron_patch.files import read_yaml
from megatron_patch.registry import INSTALL_IT

NULLS = ("null", "none", "~", "")
# Each measures the run's length, so one that is given later replaces the other.
RIVALS = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
_MIXED = ("data.path", "data.val_path")


def parse_config(arguments: Sequence[str]) -> Config:
    return build_config(read_keys(arguments))


def repeated_keys(arguments: Sequence[str]) -> list[str]:
    """A warning for each key that a later argument gives another value."""
    values: dict[str, list[str]] = defaultdict(list)
    for key, _, text in (argument.partition("=") for argument in arguments if "=" in argument):
        values[key.strip().lower()].append(text)
    return [
        f"warning: {key} is given {len(texts)} times. Only the last value, {texts[-1]}, counts, and not "
        f"{' or '.join(texts[:-1])}."
        + f" To mix them, write {key}=[{','.join(texts)}]."
        * (key in _MIXED and "[" not in "".join(texts))
        for key, texts in values.items()
        if len(set(texts)) > 1
    ]


def read_keys(arguments: Sequence[str]) -> dict[str, Any]:
    """`arguments` are an optional recipe followed by `key=value` pairs; the later value wins."""
    recipe: dict[str, Any] = {}
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        recipe = read_recipe(Path(arguments[0]))
        arguments = arguments[1:]
    return overridden(recipe, dict(_read_override(argument) for argument in arguments))


def overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {RIVALS[key] for key in RIVALS if later.get(key) is not None}
    return {key: value for key, value in earlier.items() if key not in replaced} | dict(later)


def build_config(keys: Mapping[str, Any]) -> Config:
    config = Config()
    for key, value in keys.items():
        name, entry = _table_entry(key)
        if entry is None:
            config[name] = value
        elif value is not None:
            config[name] = config[name] | {entry: value}
    config.validate()
    return config


def installed_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of those in a checkpoint. It also holds the keys of families and tasks that its run did not use."""
    known = all_keys()
    return {key: value for key, value in stored.items() if _table_entry(key)[0] in known}


def parse_data_keys(keys: Mapping[str, Any], known: Collection[str]) -> DataConfig:
    """From a function's keywords: `data.*` keys without the prefix, whose values are read as on the command line."""
    for name in keys:
        if name not in known:
            remedy = did_you_mean(name, known) or f" The keys read here are {', '.join(known)}."
            raise UserError(f"Unknown key {name}.{remedy}")
    return build_config(dict(_read_override(f"data.{name}={value}") for name, value in by_entry(keys).items())).data


def by_entry(keys: Mapping[str, Any]) -> dict[str, Any]:
    """With each entry of a mapping among the values as a key of its own."""
    flat: dict[str, Any] = {}
    for name, value in keys.items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, Mapping) else {name: value}
    return flat


def declared_name(key: str) -> str:
    """That of its table, for an entry."""
    return _table_entry(key)[0] if key.count(".") > 1 else key


def _read_override(argument: str) -> tuple[str, Any]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise UserError(f"Expected key=value, such as optimizer.lr=1e-5, but got {argument!r}.")
    key = _known_key(key, "")
    return key, _typed_value(key, text, "")


def read_recipe(path: Path, of_a_run: bool = False) -> dict[str, Any]:
    """A run's own recipe has a section for each task that was installed then. Those that have gone are passed over."""
    # Nodes, not values: they keep line numbers and repeated keys, and each scalar stays text until its type is known.
    root = read_yaml(path, "the recipe ", parse=yaml.compose)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold sections of keys, such as 'train:' with 'steps: 100' indented below it.")
    values: dict[str, Any] = {}
    for written, node in _leaves(root, "", path):
        if of_a_run and _is_of_an_absent_task(written):
            continue
        where = f"{path}, line {node.start_mark.line + 1}: "
        key = _known_key(written, where)
        if key in values:
            raise UserError(f"{where}{key} is set twice. Remove one.")
        if isinstance(node, yaml.SequenceNode):
            if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
                raise UserError(f"{where}{key} takes a plain list. Put quotes around an item with brackets or a colon.")
            values[key] = _typed_value(key, [item.value for item in node.value], where)
        else:
            values[key] = _typed_value(key, node.value, where)
    return values


def _leaves(mapping: yaml.MappingNode, prefix: str, path: Path) -> Iterator[tuple[str, yaml.Node]]:
    for name, node in mapping.value:
        key = f"{prefix}{name.value}"
        if isinstance(node, yaml.MappingNode):
            if prefix and key.lower() not in _tables():
                raise UserError(f"{path}, line {name.start_mark.line + 1}: {key} takes a value, not further keys.")
            yield from _leaves(node, f"{key}.", path)
        elif node.value != "" or key.lower() not in (*_sections(), *_tables()):
            yield key, node  # all but a section whose keys are commented out


def _known_key(written: str, where: str) -> str:
    key = written.strip().lower()
    if key in _tables():
        entry = "tower=2e-6" if key == "optimizer.rates" else "NAME=VALUE"
        raise UserError(f"{where}{key} is set one entry at a time, such as {key}.{entry}.")
    if key in all_keys() or _table_entry(key)[0] in _tables():
        return key
    same_name = [known for known in all_keys() if known.split(".")[1] == key.split(".")[-1]]
    hint = f" Did you mean {' or '.join(same_name)}?" if same_name else did_you_mean(key, all_keys())
    hint = hint or f" `megatron-patch train --help` lists the keys. {INSTALL_IT}"
    if where and key in _sections():  # YAML has read the lines below it as one text
        hint += " A key goes on a line of its own, with a plain space after its colon."
    raise UserError(f"{where}Unknown key {written}.{hint}")


def _is_of_an_absent_task(key: str) -> bool:
    """A section that resembles a known one is rather a slip in editing the file."""
    section, dot, _ = key.lower().partition(".")
    return bool(dot) and not get_close_matches(section, _sections(), cutoff=0.8)


def _sections() -> set[str]:
    return {each.group.section for each in all_keys().values()}


def _tables() -> list[str]:
    """The keys that hold a mapping."""
    return [name for name, each in all_keys().items() if get_origin(each.hint) is dict]


def _table_entry(key: str) -> tuple[str, str | None]:
    """A table's entries are set as section.name.entry."""
    section, name, *entry = key.split(".", 2) if "." in key else (key, "")
    return f"{section}.{name}", entry[0] if entry else None


def _items(text: str) -> list[str]:
    """Only the outer brackets belong to the list. Double quotes keep a comma within an item."""
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    items = next(csv.reader([inner.replace("\n", " ")], skipinitialspace=True), [])
    return [item.strip().strip("'") for item in items if item.strip()]


def _from_home(path: str) -> str:
    return f"{Path.home()}{path[1:]}" if path.startswith("~/") else path


def _typed_value(key: str, written: str | list[Any], where: str) -> Any:
    name, entry = _table_entry(key)
    declared = all_keys()[name]
    hint = declared.hint if entry is None else get_args(declared.hint)[1] | None
    options = [hint, *get_args(hint)]
    takes_list = any(get_origin(option) is list for option in options)
    value: Any = written
    if isinstance(written, str):
        if type(None) in options and written.strip().lower() in NULLS:
            return None
        is_bracketed = written.strip().startswith("[") and written.strip().endswith("]")
        if takes_list and (
            is_bracketed or get_origin(hint) is list or str not in options
        ):  # where one value will do, it may hold a comma
            value = _items(written.strip())
            if any(item.find("]") < item.find("[") or item.count("[") != item.count("]") for item in value):
                raise UserError(f"{where}{key}={written} has a stray bracket. Write a list as [a,b] or [[A],[B]].")
    elif not takes_list:
        raise UserError(f"{where}{key} takes one value, not a list.")
    if key.endswith("freeze") or any(get_origin(option) is Literal for option in options):
        value = [str(item).lower() for item in value] if isinstance(value, list) else value.lower()
    elif "path" in declared.traits:
        value = list(map(_from_home, value)) if isinstance(value, list) else _from_home(value)
    return checked(hint, value, f"{where}{key}={written}")
