"""Where an export came from, as JSON and as a model card. Both get published, so neither holds a path or free text."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from megatron_patch.checkpoint.descriptions import CARD_FILE, PROVENANCE_FILE
from megatron_patch.config.schema import all_keys
from megatron_patch.files import write_json, write_text
from megatron_patch.models.source import ModelSource
from megatron_patch.version import __version__

_LIBRARIES = ("megatron-core", "transformers", "torch")
_METRICS = ("loss", "eval_loss", "eval_token_accuracy")
_SAYS_LITTLE = re.compile(r"hf|adapter|checkpoints|step_\d+|shards")


def write_provenance(source: ModelSource, folder: Path, adapter: bool = False) -> None:
    """`source` is the model as it was opened, before any merge or change of format."""
    facts = _facts(source)
    write_json(folder / PROVENANCE_FILE, facts)
    write_text(folder / CARD_FILE, _card(facts, adapter))


def _facts(source: ModelSource) -> dict[str, Any]:
    manifest, adapter = source.location.manifest, source.adapter
    training = (manifest and manifest.training) or {}
    keys = training.get("keys") or training.get("settings", {})
    parts = [keys[key] for key in ("model.vision", "model.language") if keys.get(key)]
    published = [name for name, key in all_keys().items() if "published" in key.traits]
    facts = {
        "task": source.location.task,
        "base": _names(parts or training.get("model_path") or (adapter.base if adapter else None)),
        "data": _names(keys.get("data.path")),
        "step": training.get("step"),
        "samples": training.get("samples"),
        "lora": adapter and {"rank": adapter.rank, "alpha": adapter.alpha},
        "keys": {key: keys[key] for key in published if keys.get(key) not in (None, [])},
        "metrics": {name: value for name, value in training.get("metrics", {}).items() if name in _METRICS},
        "versions": {"megatron-patch": __version__} | {name: version(name) for name in _LIBRARIES},
    }
    return {name: value for name, value in facts.items() if value not in (None, "", {})}


def _names(paths: str | list[str] | None) -> str:
    return " and ".join(map(_name, [paths] if isinstance(paths, str) else paths or []))


def _name(path: str) -> str:
    """A hub id whole. Of a path or an address, only the end: the rest may name a person, or hold a secret."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", path):
        return "/".join(cached.groups())
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        return path
    parts = [part for part in re.sub(r"^\w+://[^/]*|\?.*", "", path).split("/") if part not in ("", ".", "..")]
    last = max((place for place, part in enumerate(parts) if not _SAYS_LITTLE.fullmatch(part)), default=0)
    return re.sub(r"[^\w./{}*+=-]", "_", "/".join(parts[last:]))


def _card(facts: dict[str, Any], adapter: bool) -> str:
    rows: dict[str, Any] = {}
    for name, value in facts.items():
        prefix = "lora." * (name == "lora")
        rows |= {prefix + key: each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    title = ("A LoRA adapter" if adapter else "A model") + (f" made from {facts['base']}" if "base" in facts else "")
    return "\n".join(
        [
            *("---", "tags:", "- megatron-patch", "---", ""),
            f"# {title}",
            "",
            f"Exported by megatron-patch. `{PROVENANCE_FILE}` holds the same facts. The base model's licence applies.",
            "",
            *("| Name | Value |", "|---|---|"),
            *(f"| {name} | `{value}` |" for name, value in rows.items()),
            "",
        ]
    )
