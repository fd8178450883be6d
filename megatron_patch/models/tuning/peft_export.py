"""Writing an adapter in PEFT's format, with a base that PEFT can load and that none of our commands will replace."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.descriptions import TOKENIZER_FILE, apply_patches, changed_files, copy_descriptions
from megatron_patch.checkpoint.distributed import read_whole
from megatron_patch.checkpoint.experts import holds_experts
from megatron_patch.checkpoint.hub import fetch, is_hub_id, split_revision
from megatron_patch.checkpoint.huggingface import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    OWN_BASE,
    finite_as,
    is_adapter,
    write_tensor_file,
)
from megatron_patch.checkpoint.mapping import Rule
from megatron_patch.errors import UserError
from megatron_patch.files import read_json, scratch_folder, staged_folder, write_json
from megatron_patch.models.assembly import as_exported
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.conversion import huggingface_tensors, own_files, write_attachment, write_weights
from megatron_patch.models.export_files import write_descriptions
from megatron_patch.models.fingerprint import fingerprint
from megatron_patch.models.locate import locate
from megatron_patch.models.notes import print_notes
from megatron_patch.models.provenance import write_provenance
from megatron_patch.models.serving import serving_notes
from megatron_patch.models.source import ModelSource, read_model, with_loadable_experts
from megatron_patch.models.tuning.adapter import Adapter, adaptable
from megatron_patch.models.tuning.peft_experts import to_peft
from megatron_patch.models.tuning.peft_files import FINGERPRINT_KEY, PREFIX
from megatron_patch.models.tuning.rows import row_rules, tables
from megatron_patch.models.tuning.selection import EMBEDDING_KEY, piece_of, transformers_rules

#: Where an adapter keeps its family's `input_settings`.
INPUT_FILE = "input_settings.json"


def write_adapter(
    source: ModelSource,
    destination: Path,
    dtype: str | None = None,
    *,
    final: Path | None = None,
    base: str | None = None,
) -> None:
    """LoRA factors and new rows are fp32, and fully trained modules keep their types, unless `dtype` is given.

    `final` is what the caller will rename the folder to, and `base` where the adapter's base has moved.
    """
    if source.adapter is None:
        raise UserError(f"{source.location.folder} has no adapter: it was not trained with lora.rank.")
    if source.adapter.base is None:
        raise UserError(
            "This model began from parts or at random, so PEFT has no base for an adapter. Export it whole."
        )
    # A server runs the base as its files say. If it would misread those, the adapter brings a base that it reads.
    served = source if base else source.location.family.for_export(source)
    assert served.adapter is not None
    tensors, settings = _tensors_and_settings(served, served.adapter, dtype)
    settings["target_modules"] = _target_names(source.mapping, served.adapter)  # so that it fits either base
    if experts := _expert_targets(source.mapping, served.adapter):
        settings["target_parameters"] = experts
    lasting = lasting_base(source, base) if served is source else None
    with staged_folder(destination) as folder:
        adapter = lasting or write_own_base(served, folder, final or destination)
        named = {PREFIX + source.mapping.live_name(name): tensor for name, tensor in tensors.items()}
        metadata = {FINGERPRINT_KEY: adapter.fingerprint} if adapter.fingerprint else None
        write_tensor_file(named, folder / ADAPTER_FILE, metadata)
        write_attachment(source, folder, dtype)
        _write_input_files(source, folder)
        origin = {"base_model_name_or_path": adapter.base, "revision": adapter.revision}
        write_json(folder / ADAPTER_CONFIG, settings | origin)
        write_provenance(source, folder, adapter=True, moved_to=lasting if base else None)
    if lasting:
        note = _inputs_note(source)
    else:
        cause = "PEFT could not count on finding those weights in" if served is source else "servers would misread"
        own = (final or destination) / OWN_BASE
        note = f"note: the adapter holds a copy of its base, in {own}, because {cause} {source.adapter.base}."
    print_notes([note, *serving_notes(source, as_exported(served).location.files, as_adapter=True)])


def _inputs_note(source: ModelSource) -> str | None:
    changed = changed_files(source.location.files, source.patches)
    training = (source.location.manifest and source.location.manifest.training) or {}
    if training.get("keys", {}).get("model.chat_template"):
        changed.append("the chat template")
    if not changed:
        return None
    return f"note: training changed {', '.join(changed)}, which a server takes from the base. Serve the merged export."


def _write_input_files(source: ModelSource, folder: Path) -> None:
    """An export's describing files, but for config.json and the code that only it names."""
    write_descriptions(source.location.files, files := scratch_folder(), source.patches)
    config = read_json(files / "config.json")
    if keys := {key: value for key, value in config.items() if key in source.location.family.input_settings}:
        write_json(folder / INPUT_FILE, keys)
    if tokenizer_class := source.location.family.tokenizer_class:
        apply_patches(files, {TOKENIZER_FILE: {"tokenizer_class": tokenizer_class}})
    (files / "config.json").unlink()  # beside one, transformers would look for the whole model's weights
    copy_descriptions(files, folder, {})


def _tensors_and_settings(
    source: ModelSource, adapter: Adapter, dtype: str | None
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors by their names in the rules, and the config but for its base and targets."""
    mapping = source.mapping
    rows, (saved, loose) = _new_rows(source, adapter), _trained_in_full(mapping, adapter)
    small_type = getattr(torch, dtype or "float32")
    small = {
        name: finite_as(name, read_whole(source.weights.fill, rule.key, rule.shape), small_type).view(shape)
        for rule, _ in [*adapter.rules(mapping), *rows]
        for name, shape in rule.sources.items()
    }
    tensors = to_peft(small, adapter) | _whole_tensors(source, saved, loose, dtype)
    wrapped = [(m, kind) for m in adapter.modules for kind in ("weight", "bias") if f"{m}.{kind}" in loose]
    tensors |= {f"{module}.base_layer.{kind}": tensors.pop(f"{module}.{kind}") for module, kind in wrapped}
    if tied := source.architecture.decoder.tied and EMBEDDING_KEY in adapter.trained:
        tensors[mapping.head] = tensors[mapping.embedding].clone()
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": adapter.rank,
        "lora_alpha": _plainest(adapter.alpha),
        "lora_dropout": adapter.dropout,
        "bias": "lora_only" if any(kind == "bias" for _, kind in wrapped) else "none",
        "modules_to_save": [_live_module(f"{module}.weight", mapping) for module in saved] or None,
    }
    # These only where they are needed, since older releases of PEFT do not know them all.
    for key, values in (("rank_pattern", adapter.ranks), ("alpha_pattern", adapter.alphas)):
        if values:
            settings[key] = {_live_module(f"{m}.weight", mapping): _plainest(value) for m, value in values.items()}
    if rows:
        ids = list(source.new_tokens)
        settings["trainable_token_indices"] = {_live_module(next(iter(t.sources)), mapping): ids for _, t in rows}
    if tied:
        settings["ensure_weight_tying"] = True
    return tensors, settings


def _plainest(number: float) -> float:
    return int(number) if float(number).is_integer() else number


def serving_note(source: ModelSource) -> str | None:
    """Servers such as vLLM and SGLang swap in LoRA on the language model's layers, and by default nothing else."""
    adapter, mapping = source.adapter, source.mapping
    assert adapter is not None
    hosts = adaptable(mapping)
    adapted = dict.fromkeys(piece_of(hosts[module].key, mapping) for module in adapter.modules)
    whole = dict.fromkeys(piece_of(key, mapping) for key in adapter.trained)
    touched = [
        *(f"LoRA on the {part}" for part in adapted if part != "decoder"),
        *([f"trained weights of the {', '.join(whole)}"] if whole else []),
        *(["new tokens"] if source.new_tokens else []),
        *(["ranks or alphas that differ by module"] if adapter.ranks or adapter.alphas else []),
    ]
    if not touched:
        return None
    return f"note: the adapter holds {' and '.join(touched)}. PEFT loads that; for a server, use the merged export."


def _new_rows(source: ModelSource, adapter: Adapter) -> list[tuple[Rule, Rule]]:
    return [pair for pair in row_rules(source.mapping, source.new_tokens) if pair[1].key not in adapter.trained]


def _trained_in_full(mapping: Mapping, adapter: Adapter) -> tuple[list[str], set[str]]:
    """(modules that PEFT stores whole, single tensors). A module with an adapter in it cannot be one of the first."""
    trained = (rule for rule in transformers_rules(mapping) if rule.key in adapter.trained)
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
    targets = [_live_module(f"{module}.weight", mapping) for module in adapter.modules if not holds_experts(module)]
    last_names = sorted({target.rpartition(".")[2] for target in targets})
    paths = {mapping.live_name(name) for rule in mapping.rules for name in rule.sources}
    selected = {path.rpartition(".")[0] for path in paths if set(path.split(".")[:-1]).intersection(last_names)}
    return last_names if selected == set(targets) else targets


def _expert_targets(mapping: Mapping, adapter: Adapter) -> list[str]:
    """Their names within a layer, if all layers are adapted alike."""
    targets = list(filter(holds_experts, adapter.modules))
    endings = tuple(dict.fromkeys(".".join(target.split(".")[-3:]) for target in targets))
    selected = {name for name in mapping.expert_shapes if name.endswith(endings)}
    return list(endings if selected == set(targets) else map(mapping.live_name, targets))


def lasting_base(source: ModelSource, named: str | None = None) -> Adapter | None:
    """The adapter, with a base that it can go on naming. None if it needs its own. `named` is where that has moved."""
    adapter = source.adapter
    assert adapter is not None and adapter.base is not None
    if named:
        folder = fetch(named, weights=True)
        if not (found := _as_base(source, folder)):
            raise UserError(
                f"--base {named} does not hold the weights that this adapter was trained on, as a Hugging Face model. "
                "Leave --base out: the adapter then holds its own base if its first one is gone."
            )
        if is_hub_id(named):
            return replace(found, base=split_revision(named)[0], revision=folder.name)
        folder = folder.resolve()
        return None if _may_be_replaced(folder) else replace(found, base=str(folder), revision=None)
    if with_loadable_experts(source) is not source:
        return None
    if not (folder := Path(adapter.base)).is_absolute():  # on the hub, where a commit never changes
        return adapter
    return None if _may_be_replaced(folder) else _as_base(source, folder)


def write_own_base(source: ModelSource, folder: Path, final: Path) -> Adapter:
    """Writes the model without its factors into the adapter's `folder`, which will lie at `final`.

    What trained in full has its trained values there, since a checkpoint has no others. The adapter replaces those.
    """
    assert source.adapter is not None
    types = {source.mapping.usual_name(name): getattr(torch, dtype) for name, dtype in source.tensor_types.items()}
    exact = all(
        torch.equal(tensor.to(types.get(name, torch.float32)).float(), tensor)
        for rule in _frozen_rules(source)
        for name, tensor in _frozen_values(source, rule, source, source.architecture.decoder.vocab)
    )
    plain, dtype = with_loadable_experts(replace(source, adapter=None)), None if exact else "float32"
    (own := folder / OWN_BASE).mkdir()
    write_weights(plain, own, dtype, transformers_rules(source.mapping), source.carried)
    write_attachment(plain, own, dtype)
    write_descriptions(source.location.files, own, source.patches)
    written = fingerprint(read_model(locate(str(own), weights=True)), together=False)
    return replace(source.adapter, base=str(final.resolve() / OWN_BASE), revision=None, fingerprint=written)


def _may_be_replaced(folder: Path) -> bool:
    """A run that goes on replaces its exports, and an adapter's own base with them."""
    is_export = folder.name.partition(".")[0] == "hf" and (folder.parent / "run.json").exists()
    return is_export or (folder.name == OWN_BASE and is_adapter(folder.parent))


def _as_base(source: ModelSource, folder: Path) -> Adapter | None:
    """The adapter with the fingerprint of `folder`, if transformers would load its frozen weights from there."""
    assert source.adapter is not None
    try:
        location = locate(str(folder), weights=True)
        if location.manifest or is_adapter(folder):
            return None
        base = read_model(location)
    except UserError:
        return None
    if not (files := own_files(base)) or files.lacks_index:
        return None
    found = fingerprint(base, together=False)
    if found == source.adapter.fingerprint or _has_frozen_weights(base, source):
        return replace(source.adapter, fingerprint=found)
    return None


def _has_frozen_weights(base: ModelSource, source: ModelSource) -> bool:
    """For a base whose fingerprint is unknown, or differs only by its types or by what the adapter replaces."""
    theirs, vocab = {rule.key: rule for rule in transformers_rules(base.mapping)}, base.architecture.decoder.vocab
    if theirs.keys() - {rule.key for rule in source.mapping.rules}:
        return False
    for rule in _frozen_rules(source):
        if rule.key not in theirs or rule.sources.keys() != theirs[rule.key].sources.keys():
            return False
        ours, found = _frozen_values(source, rule, source, vocab), _frozen_values(base, theirs[rule.key], source, vocab)
        if not all(torch.equal(a, b) for (_, a), (_, b) in zip(ours, found, strict=True)):
            return False
    return True


def _frozen_rules(source: ModelSource) -> list[Rule]:
    assert source.adapter is not None
    return [rule for rule in transformers_rules(source.mapping) if rule.key not in source.adapter.trained]


def _frozen_values(
    model: ModelSource, rule: Rule, tuned: ModelSource, vocab: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """A table comes with its first `vocab` rows, less those that `tuned` has trained."""
    for name, tensor in rule.split(read_whole(model.weights.fill, rule.key, rule.shape)).items():
        if rule in tables(model.mapping):
            tensor[[token for token in tuned.new_tokens if token < len(tensor)]] = 0
            tensor = tensor[:vocab]
        yield name, tensor
