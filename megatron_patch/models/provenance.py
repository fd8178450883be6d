"""Where an export came from, as provenance.json and a model card. Both get published: no path, person or free text."""

import getpass
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

from megatron_patch.checkpoint.descriptions import CARD_FILE, PROVENANCE_FILE
from megatron_patch.checkpoint.hub import dataset_name
from megatron_patch.config.keys import Key
from megatron_patch.config.schema import all_keys
from megatron_patch.data.finding.address import Address
from megatron_patch.files import write_json, write_text
from megatron_patch.models.card import Facts, model_card
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.adapter import Adapter
from megatron_patch.registry import keys_of_other_tasks
from megatron_patch.version import __version__

_LIBRARIES = ("megatron-core", "transformers", "torch")
_CACHED = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?$")


def write_provenance(source: ModelSource, folder: Path, adapter: bool = False, moved_to: Adapter | None = None) -> None:
    """`source` is the model before any merge or change of format. `moved_to` names its adapter's base anew."""
    facts = _facts(source, moved_to)
    write_json(folder / PROVENANCE_FILE, facts)
    write_text(folder / CARD_FILE, model_card(facts, adapter, chats=source.location.family.task == "chat"))


def public_name(path: str) -> str:
    """Only the end of a path or an address: the rest may name a person, or hold a secret."""
    if "://" in path:
        path = re.split(r"[?#]", path)[0].partition("://")[2].partition("/")[2].rpartition("@")[2]
    place = PurePosixPath(path)
    name = "home" if place.parent.name.lower() in ("home", "users") else place.name
    with suppress(KeyError, OSError):  # a container's user may have no name
        name = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "user", name, flags=re.IGNORECASE)
    return re.sub(r"[^\w.{}*+=-]", "_", re.sub(r"hf_[A-Za-z0-9]{30,}", "token", name)) or "unnamed"


def public_dataset(written: str) -> Facts:
    """What an entry of `data.path` says by itself."""
    address = Address(written) if "://" in written and not written.startswith("hf://") else Address.of(written)
    hub_id = dataset_name(address.place) if address.on_hub else None
    chosen = {"config": address.config, "split": address.split}
    facts = {"name": hub_id or public_name(address.place), "hub_id": hub_id, "rows": address.rows}
    return known(facts | {key: public_name(value) for key, value in chosen.items() if value})


def public_bases(training: Mapping[str, Any], adapter: Adapter | None) -> list[Facts]:
    """From a run's state. The model whose weights it started from comes first, then any other part or adapter."""
    keys, bases = _keys(training), []
    commits = {name.partition("@")[0]: commit for name, commit in training.get("commits", {}).items()}
    if adapter and adapter.base:
        bases.append(_base(adapter.base, not Path(adapter.base).is_absolute(), adapter.revision, adapter.fingerprint))
    if keys.get("model.vision"):
        named = dict.fromkeys((keys["model.vision"], keys["model.language"]))
    else:
        named = {training.get("model_path"): training.get("fingerprint")}
        named |= {keys.get("lora.path"): None} if keys.get("model.path") else {}
    for path, fingerprint in named.items():
        if path:
            commit = commits.get(path.partition("@")[0])  # a local path may look like a hub id, but has no commit
            base = _base(path, bool(commit), commit, fingerprint)
            is_adapters_base = adapter and adapter.base and base["name"] == bases[0]["name"]
            bases += [] if is_adapters_base else [base]
    return bases


def known(facts: Mapping[str, Any]) -> Facts:
    return {name: value for name, value in facts.items() if value not in (None, "", {}, [])}


def _base(path: str, on_hub: bool, commit: str | None, fingerprint: str | None) -> Facts:
    hub_id = path.partition("@")[0] if on_hub else None
    if cached := _CACHED.search(path):
        hub_id, commit = f"{cached[1]}/{cached[2]}", cached[3]
    return known({"name": hub_id or public_name(path), "hub_id": hub_id, "commit": commit, "fingerprint": fingerprint})


def _facts(source: ModelSource, moved_to: Adapter | None) -> Facts:
    manifest, adapter = source.location.manifest, source.adapter
    training = (manifest and manifest.training) or {}
    keys, recorded = _keys(training), training.get("provenance", {})
    bases = recorded.get("base_models") or public_bases(training, adapter)
    bases = [*public_bases({}, moved_to), *bases[1:]] if moved_to else bases
    datasets = recorded.get("datasets") or list(_datasets_in(keys))
    metrics = training.get("metrics", {})
    foreign = keys_of_other_tasks(source.location.task)
    own = {name: key for name, key in all_keys().items() if key.group not in foreign}
    facts = {
        "task": source.location.task,
        "base": " and ".join(base["name"] for base in bases),
        "base_models": bases,
        "from_random_weights": keys.get("model.init") == "random" or None,
        "licence": recorded.get("licence"),
        "data": " and ".join(each["name"] for each in datasets if each["use"] == "training"),
        "datasets": [{key: value for key, value in each.items() if key != "member"} for each in datasets],
        "step": training.get("step"),
        "samples": training.get("samples"),
        "lora": adapter and {"rank": adapter.rank, "alpha": adapter.alpha},
        "keys": known({name: keys.get(name) for name, key in own.items() if _is_public(key, keys.get(name))}),
        "metrics": _numbers(metrics),
        "metrics_by_dataset": _by_dataset(metrics.get("datasets", {}), datasets),
        "trained_with": recorded.get("version"),
        "versions": {"megatron-patch": __version__} | {name: version(name) for name in _LIBRARIES},
    }
    return known(facts)


def _keys(training: Mapping[str, Any]) -> Mapping[str, Any]:
    return training.get("keys") or training.get("settings", {})


def _is_public(key: Key, value: Any) -> bool:
    """Beside the keys that say so, any number or switch that was set and bears on the weights."""
    is_plain = all(isinstance(each, int | float) for each in (value if isinstance(value, list) else [value]))
    bears = key.affects not in ("machine", "place") and key.group.section != "run"
    return "published" in key.traits or (is_plain and bears and value != key.default)


def _datasets_in(keys: Mapping[str, Any]) -> Iterator[Facts]:
    """All that a checkpoint without a record knows."""
    for key, use in (("data.path", "training"), ("data.val_path", "validation")):
        for written in [paths] if isinstance(paths := keys.get(key), str) else paths or []:
            yield public_dataset(written.partition("#")[0]) | {"use": use}


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


def _by_dataset(results: Mapping[str, Any], datasets: list[Facts]) -> list[Facts]:
    """An evaluation calls its datasets MEMBER or MEMBER/PART, or, if there is only one member, by their own names."""
    members = sorted((each for each in datasets if "member" in each), key=lambda each: -len(each["member"]))
    entries = []
    for name, metrics in results.items():
        member = next((each for each in members if f"{name}/".startswith(f"{each['member']}/")), None)
        own = member or (members[0] if len(members) == 1 else {"name": public_name(name)})
        is_part = name != own.get("member") and (member or len(members) == 1 < len(results))
        facts = {key: own.get(key) for key in ("name", "hub_id", "commit", "config")}
        entries.append(known(facts | {"part": public_name(name) if is_part else None, "metrics": _numbers(metrics)}))
    return entries
