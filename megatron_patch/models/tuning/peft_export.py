"""Writing an adapter in PEFT's format."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.blocks import read_whole
from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG, ADAPTER_FILE, copy_descriptions, write_tensor_file
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.errors import UserError
from megatron_patch.files import staged_folder, write_json
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.conversion import huggingface_tensors, write_locator
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.adapter import Adapter, linear_modules
from megatron_patch.models.tuning.rows import row_rules
from megatron_patch.models.tuning.selection import EMBEDDING_KEY, PARTS, part_of

PREFIX = "base_model.model."
#: Beside a config.json, transformers would look for the whole model's weights here.
BASE_FILES = ("config.json", "generation_config.json", "README.md", "*.py")


def write_adapter(source: ModelSource, destination: Path, dtype: str | None = None) -> None:
    """LoRA factors and new rows are fp32, and fully trained modules keep their types, unless `dtype` is given."""
    adapter, mapping = source.adapter, source.mapping
    if adapter is None:
        raise UserError(f"{source.location.folder} has no adapter: it was not trained with lora.rank.")
    if adapter.base is None:
        raise UserError(
            "This model was assembled from parts, so PEFT has no base to load an adapter on. Export it whole."
        )
    rows, saved = _new_rows(source, adapter), _saved_modules(mapping, adapter)
    small = [rule for rule, _ in [*adapter.rules(mapping), *rows]]
    tensors = {
        name: read_whole(source.weights.fill, rule.key, rule.shape).to(getattr(torch, dtype or "float32"))
        for rule in small
        for name in rule.sources
    }
    tensors |= _tensors_within(source, saved, dtype)
    if tied := source.architecture.decoder.tied and EMBEDDING_KEY in adapter.trained:
        tensors[mapping.head] = tensors[mapping.embedding].clone()
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "inference_mode": True,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "lora_dropout": adapter.dropout,
        "bias": "none",
        "target_modules": _target_names(mapping, adapter),
        "modules_to_save": [_live_module(f"{module}.weight", mapping) for module in saved] or None,
    }
    # These two only where they are needed, since older releases of PEFT do not know them.
    if rows:
        ids = list(source.new_tokens)
        settings["trainable_token_indices"] = {_live_module(next(iter(t.sources)), mapping): ids for _, t in rows}
    if tied:
        settings["ensure_weight_tying"] = True
    with staged_folder(destination) as folder:
        write_tensor_file({PREFIX + mapping.live_name(name): t for name, t in tensors.items()}, folder / ADAPTER_FILE)
        write_locator(source, folder, dtype)
        copy_descriptions(source.location.files, folder, source.patches)
        for file in [file for pattern in BASE_FILES for file in folder.glob(pattern)]:
            file.unlink()
        write_json(folder / ADAPTER_CONFIG, settings)


def serving_note(source: ModelSource) -> str | None:
    """Servers such as vLLM and SGLang swap in LoRA on the language model's layers, and by default nothing else."""
    adapter, mapping = source.adapter, source.mapping
    assert adapter is not None
    hosts = linear_modules(mapping)
    adapted = dict.fromkeys(part_of(hosts[module].key, mapping) for module in adapter.modules)
    touched = [
        *(f"LoRA on the {part}" for part in adapted if part != "decoder"),
        *(f"trained weights of the {part}" for part in dict.fromkeys(part_of(k, mapping) for k in adapter.trained)),
        *(["new tokens"] if source.new_tokens else []),
    ]
    if not touched:
        return None
    return f"note: the adapter holds {' and '.join(touched)}. PEFT loads that; for a server, use the merged export."


def _new_rows(source: ModelSource, adapter: Adapter) -> list[tuple[Rule, Rule]]:
    return [pair for pair in row_rules(source.mapping, source.new_tokens) if pair[1].key not in adapter.trained]


def _saved_modules(mapping: Mapping, adapter: Adapter) -> list[str]:
    """The modules that own a fully trained tensor. PEFT stores each whole, with its children."""
    trained = (rule for rule in mapping.rules if rule.key in adapter.trained and rule.key.startswith(tuple(PARTS)))
    owners = dict.fromkeys(name.rpartition(".")[0] for rule in trained for name in rule.sources)
    return [module for module in owners if not _inside(module, owners)]


def _inside(name: str, modules: Iterable[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _tensors_within(source: ModelSource, modules: list[str], dtype: str | None) -> Iterator[tuple[str, torch.Tensor]]:
    mapping = source.mapping
    rules = [rule for rule in mapping.rules if any(_inside(name, modules) for name in rule.sources)]
    for stored_name, tensor in huggingface_tensors(source, dtype, rules):
        if _inside(name := mapping.usual_name(stored_name), modules):
            yield name, tensor


def _live_module(tensor: str, mapping: Mapping) -> str:
    return mapping.live_name(tensor).rpartition(".")[0]


def _target_names(mapping: Mapping, adapter: Adapter) -> list[str]:
    """Last names alone, which every server reads, if they select no other module."""
    targets = [_live_module(f"{module}.weight", mapping) for module in adapter.modules]
    last_names = sorted({target.rpartition(".")[2] for target in targets})
    paths = {mapping.live_name(name) for rule in mapping.rules for name in rule.sources}
    selected = {path.rpartition(".")[0] for path in paths if set(path.split(".")[:-1]).intersection(last_names)}
    return last_names if selected == set(targets) else targets
