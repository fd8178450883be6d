"""Writing an adapter in PEFT's format."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.blocks import read_whole
from megatron_patch.checkpoint.descriptions import copy_descriptions
from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG, ADAPTER_FILE, write_tensor_file
from megatron_patch.checkpoint.manifest import is_megatron_checkpoint
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, remove_matching, staged_folder, write_json
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.conversion import huggingface_tensors, write_locator
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.adapter import Adapter, linear_modules
from megatron_patch.models.tuning.rows import row_rules
from megatron_patch.models.tuning.selection import EMBEDDING_KEY, PARTS, part_of

PREFIX = "base_model.model."
#: Beside a config.json, transformers would look for the whole model's weights here.
BASE_FILES = ("config.json", "generation_config.json", "README.md", "*.py")
#: OpenGVLab's format has its processor's settings in config.json, so an adapter keeps them in this file.
INPUT_FILE = "input_settings.json"
INPUT_KEYS = ("template", "dynamic_image_size", "min_dynamic_patch", "max_dynamic_patch", "use_thumbnail", "pad2square")


def write_adapter(source: ModelSource, destination: Path, dtype: str | None = None) -> None:
    """LoRA factors and new rows are fp32, and fully trained modules keep their types, unless `dtype` is given."""
    adapter, mapping = source.adapter, source.mapping
    if adapter is None:
        raise UserError(f"{source.location.folder} has no adapter: it was not trained with lora.rank.")
    if adapter.base is None:
        raise UserError(
            "This model began from parts or at random, so PEFT has no base for an adapter. Export it whole."
        )
    rows, (saved, loose) = _new_rows(source, adapter), _trained_in_full(mapping, adapter)
    small = [rule for rule, _ in [*adapter.rules(mapping), *rows]]
    tensors = {
        name: read_whole(source.weights.fill, rule.key, rule.shape).to(getattr(torch, dtype or "float32"))
        for rule in small
        for name in rule.sources
    }
    tensors |= _whole_tensors(source, saved, loose, dtype)
    biases = [module for module in adapter.modules if f"{module}.bias" in loose]
    tensors |= {f"{module}.base_layer.bias": tensors.pop(f"{module}.bias") for module in biases}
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
        "bias": "lora_only" if biases else "none",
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
        if keys := {key: value for key, value in read_json(folder / "config.json").items() if key in INPUT_KEYS}:
            write_json(folder / INPUT_FILE, keys)
        remove_matching(folder, BASE_FILES)
        write_json(folder / ADAPTER_CONFIG, settings)


def serving_note(source: ModelSource) -> str | None:
    """Servers such as vLLM and SGLang swap in LoRA on the language model's layers, and by default nothing else."""
    adapter, mapping = source.adapter, source.mapping
    assert adapter is not None
    hosts = linear_modules(mapping)
    adapted = dict.fromkeys(part_of(hosts[module].key, mapping) for module in adapter.modules)
    whole = dict.fromkeys(part_of(key, mapping) for key in adapter.trained)
    touched = [
        *(f"LoRA on the {part}" for part in adapted if part != "decoder"),
        *([f"trained weights of the {', '.join(whole)}"] if whole else []),
        *(["new tokens"] if source.new_tokens else []),
    ]
    notes = []
    if touched:
        notes.append(
            f"the adapter holds {' and '.join(touched)}. PEFT loads that; for a server, use the merged export."
        )
    if adapter.base and is_megatron_checkpoint(Path(adapter.base)):
        notes.append(f"its base is the Megatron checkpoint {adapter.base}. For PEFT, export that with `convert`.")
    return "\n".join(f"note: {note}" for note in notes) or None


def _new_rows(source: ModelSource, adapter: Adapter) -> list[tuple[Rule, Rule]]:
    return [pair for pair in row_rules(source.mapping, source.new_tokens) if pair[1].key not in adapter.trained]


def _trained_in_full(mapping: Mapping, adapter: Adapter) -> tuple[list[str], set[str]]:
    """(modules that PEFT stores whole, single tensors). A module with an adapter in it cannot be one of the first."""
    trained = (rule for rule in mapping.rules if rule.key in adapter.trained and rule.key.startswith(tuple(PARTS)))
    owners = {name: name.rpartition(".")[0] for rule in trained for name in rule.sources}
    loose = {name for name, owner in owners.items() if any(_inside(f"{m}.", [owner]) for m in adapter.modules)}
    whole = dict.fromkeys(owner for name, owner in owners.items() if name not in loose)
    return [module for module in whole if not _inside(module, whole)], loose


def _inside(name: str, modules: Iterable[str]) -> bool:
    return name.startswith(tuple(f"{module}." for module in modules))


def _whole_tensors(
    source: ModelSource, modules: list[str], loose: set[str], dtype: str | None
) -> dict[str, torch.Tensor]:
    mapping = source.mapping
    wanted = loose | {name for rule in mapping.rules for name in rule.sources if _inside(name, modules)}
    rules = [rule for rule in mapping.rules if wanted & rule.sources.keys()]
    tensors = ((mapping.usual_name(name), tensor) for name, tensor in huggingface_tensors(source, dtype, rules))
    return {name: tensor for name, tensor in tensors if name in wanted}


def _live_module(tensor: str, mapping: Mapping) -> str:
    return mapping.live_name(tensor).rpartition(".")[0]


def _target_names(mapping: Mapping, adapter: Adapter) -> list[str]:
    """Last names alone, which every server reads, if they select no other module."""
    targets = [_live_module(f"{module}.weight", mapping) for module in adapter.modules]
    last_names = sorted({target.rpartition(".")[2] for target in targets})
    paths = {mapping.live_name(name) for rule in mapping.rules for name in rule.sources}
    selected = {path.rpartition(".")[0] for path in paths if set(path.split(".")[:-1]).intersection(last_names)}
    return last_names if selected == set(targets) else targets
