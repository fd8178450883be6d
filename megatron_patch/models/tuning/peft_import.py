"""Reading an adapter in PEFT's format on top of its base model."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from megatron_patch.checkpoint.descriptions import apply_patches, overlay_descriptions, read_if_present
from megatron_patch.checkpoint.distributed import read_whole
from megatron_patch.checkpoint.experts import holds_experts
from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG, SafetensorsFolder
from megatron_patch.errors import UserError
from megatron_patch.files import scratch_folder
from megatron_patch.models.assembly import Borrowed, Supplied, Tensors, assembled, overlaid, patched_files
from megatron_patch.models.attachment import attachment_in
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.source import ModelSource, untied
from megatron_patch.models.tuning.adapter import Adapter, linear_modules
from megatron_patch.models.tuning.peft_experts import from_peft, peft_names
from megatron_patch.models.tuning.peft_export import INPUT_FILE
from megatron_patch.models.tuning.peft_files import AdapterTensors, PeftConfig, read_adapter_tensors
from megatron_patch.models.tuning.rows import row_rules, tables
from megatron_patch.models.tuning.selection import transformers_rules
from megatron_patch.models.tuning.tokens import fitting_tokenizer, mean_row, vocab_patch, with_rows
from megatron_patch.models.weights import check_tensors

type Naming = Callable[[str], str]  #: a tensor's name in the rules -> the one that an adapter's config goes by


def with_adapter(base: ModelSource, folder: Path, config: PeftConfig) -> ModelSource:
    """The adapter of the result names no base yet."""
    mapping = base.mapping
    tensors = read_adapter_tensors(folder, mapping)
    # A config's patterns were written for the names that its factors have, unless those were renamed since.
    namings: list[Naming] = [str, mapping.live_name] if tensors.earlier_names else [mapping.live_name]
    experts = _adapted_experts(mapping, config, namings, folder)
    of_linear = tensors.factors.keys() - {name for _, name in peft_names(experts)}
    modules = _adapted_modules(mapping, of_linear, config, namings, folder) + experts
    saved = _saved_tensors(base, tensors, config, namings, folder)

    source, whole = _with_whole_tensors(base, folder, tensors, saved, config)
    trained = [rule.key for rule in source.mapping.rules if whole & rule.sources.keys()]
    source = _with_token_rows(source, folder, config.trainable_token_indices, dict(tensors.rows))
    if (folder / "tokenizer_config.json").exists():
        fitting_tokenizer(source, folder)

    rank, alpha = config.r, config.plain_alpha(config.lora_alpha, config.r)
    own = {module: config.rank_and_alpha([_module(module, naming) for naming in namings]) for module in modules}
    adapter = Adapter(
        rank,
        alpha,
        config.lora_dropout,
        modules,
        base=None,
        trained=tuple(trained),
        ranks={module: value for module, (value, _) in own.items() if value != rank},
        alphas={module: value for module, (_, value) in own.items() if value != alpha},
    )
    rules = [rule for rule, _ in adapter.rules(source.mapping)]
    factors = from_peft(tensors.factors, adapter, source.mapping, folder)
    return overlaid(replace(source, adapter=adapter), rules, factors, folder, ADAPTER_CONFIG)


def _module(module: str, naming: Naming) -> str:
    return naming(f"{module}.weight").removesuffix(".weight")


def _adapted_experts(mapping: Mapping, config: PeftConfig, namings: list[Naming], folder: Path) -> tuple[str, ...]:
    names = (name for rule in transformers_rules(mapping) for name in rule.sources)
    selected = tuple(name for name in names if any(config.adapts_parameter(naming(name)) for naming in namings))
    others = [name for name in selected if not holds_experts(name)]
    if others or (config.target_parameters and not selected):
        raise UserError(
            f"{folder / ADAPTER_CONFIG} has target_parameters={config.target_parameters}, and only the experts' "
            "gate_up_proj and down_proj are supported there. Merge it with PEFT, and give the merged model."
        )
    if selected and config.lora_dropout:
        raise UserError(
            f"{folder / ADAPTER_CONFIG} has target_parameters, which PEFT refuses with lora_dropout. Set 0."
        )
    return selected


def _adapted_modules(
    mapping: Mapping, factors: set[str], config: PeftConfig, namings: list[Naming], folder: Path
) -> tuple[str, ...]:
    """Those that have factors. They must be just the ones that the config selects."""
    hosts, stored = linear_modules(mapping), {re.sub(r"\.lora_.*", "", name) for name in factors}
    if unknown := sorted(stored - hosts.keys()):
        raise UserError(f"{folder} adapts {unknown[0]}, {_why_unknown(unknown[0], mapping)}")
    shapes = {name: shape for rule in transformers_rules(mapping) for name, shape in rule.sources.items()}
    matrices = {mapping.head, *(name for name, shape in shapes.items() if len(shape) > 1)}
    adaptable = [name.removesuffix(".weight") for name in matrices if name.endswith(".weight")]
    selections = [{m for m in adaptable if config.adapts(_module(m, naming), m in hosts)} for naming in namings]
    selected = min(selections, key=lambda selection: len(selection ^ stored))
    if missing := sorted(selected - stored):
        raise UserError(
            f"{folder} has no factors for {len(missing)} of the {len(selected)} modules that its {ADAPTER_CONFIG} "
            f"selects, such as {_module(missing[0], namings[0])}. Save the adapter again, or, if those were never "
            "adapted, take them out of target_modules."
        )
    if unselected := sorted(stored - selected):
        raise UserError(
            f"{folder} has factors for {_module(unselected[0], namings[0])}, but target_modules, exclude_modules, "
            f"layers_to_transform or modules_to_save in its {ADAPTER_CONFIG} leave that module out, and so would "
            "PEFT. Correct the config, or remove those factors."
        )
    return tuple(module for module in hosts if module in stored)


def _why_unknown(module: str, mapping: Mapping) -> str:
    if re.search(r"\.experts(\.base_layer)*$", module):
        return f"but target_parameters in its {ADAPTER_CONFIG} does not ask for that. Correct the config."
    if mapping.expert_shapes and re.search(r"\.(experts\.\d+\.\w+|mlp\.gate)$", module):
        return (
            "as a linear layer. Experts can be adapted only together, through target_parameters, and a router not at "
            "all. Merge it with the trainer that wrote it, and give the merged model."
        )
    if within_stack := re.fullmatch(r"(.*\.)([^.]+\.\d+\..*)", module):
        prefix, ending = within_stack.groups()
        alike = (_module(host, mapping.live_name) for host in linear_modules(mapping))
        if found := sorted((host for host in alike if host.endswith(f".{ending}")), key=len):
            return (
                f"but its base calls that module {found[0]}. The names have the prefix {prefix} because the adapter "
                "was saved from a part of the model, or from a wrapper around it. Save it from the whole model."
            )
    return (
        "which is no linear layer in the decoder, tower or projector of its base. Check that this is its base, "
        "or merge it with PEFT first."
    )


def _saved_tensors(
    base: ModelSource, tensors: AdapterTensors, config: PeftConfig, namings: list[Naming], folder: Path
) -> set[str]:
    """Those of `modules_to_save`, of which PEFT trains a copy. The files must hold them."""
    mapping = base.mapping
    names = {mapping.head, *(name for rule in transformers_rules(mapping) for name in rule.sources)}
    saved = {name for name in names if any(config.saves(naming(name)) for naming in namings)}
    needed = saved | tensors.originals.keys()
    if base.architecture.decoder.tied and config.ensure_weight_tying and mapping.embedding in tensors.whole:
        needed -= {mapping.head}
    if missing := sorted(needed - tensors.whole.keys()):
        raise UserError(
            f"{folder} lacks the trained copy of {namings[0](missing[0])}, which lies in one of its modules_to_save. "
            f"Save the adapter again, or, if that module did not train, take it out of {ADAPTER_CONFIG}."
        )
    return saved | tensors.originals.keys()


def _with_whole_tensors(
    base: ModelSource, folder: Path, tensors: AdapterTensors, saved: set[str], config: PeftConfig
) -> tuple[ModelSource, set[str]]:
    """The base under the adapter's tokenizer and processor files, with the tensors that it saved whole; their names."""
    mapping, decoder = base.mapping, base.architecture.decoder
    whole: Tensors = dict(tensors.whole)
    overlay_descriptions(base.location.files, folder, files := scratch_folder())
    inputs = read_if_present(folder, INPUT_FILE)
    settings = {key: inputs[key] for key in base.location.family.input_settings if key in inputs}
    apply_patches(files, {"config.json": settings})
    given, pair = Supplied(whole).tensors, (mapping.embedding, mapping.head)
    if sizes := [given[name].shape[0] for name in pair if name in whole]:
        if decoder.tied:
            embedding, head = _tied_tables(base, tensors, saved, config, sizes[0], folder)
            whole |= {mapping.embedding: embedding, mapping.head: head}
            if torch.equal(embedding, head):
                del whole[mapping.head]
            else:
                files = patched_files(files, {"config.json": untied(files)})
        elif sizes[0] != decoder.vocab:
            whole |= {name: _base_table(base, name, sizes[0], folder) for name in pair if name not in whole}
        if sizes[0] != decoder.vocab:
            files = patched_files(files, vocab_patch(files, sizes[0]))
    for rule in mapping.rules:  # a fused tensor is replaced as one
        if whole.keys() & rule.sources.keys() and rule.sources.keys() - whole.keys():
            fused = read_whole(base.weights.fill, rule.key, rule.shape)
            whole |= {name: tensor for name, tensor in rule.split(fused).items() if name not in whole}
    heads = SafetensorsFolder(folder / attachment.name) if (attachment := attachment_in(folder)) else None
    beside: Tensors = {name: Borrowed(heads, name) for name in heads.tensors} if heads else {}
    return assembled(files, whole | beside, base, where=folder), set(whole)


def _tied_tables(
    base: ModelSource, tensors: AdapterTensors, saved: set[str], config: PeftConfig, vocab: int, folder: Path
) -> tuple[torch.Tensor, torch.Tensor]:
    """The embedding and the head. PEFT trains a copy of each that is `saved`; the other keeps the shared table."""
    pair = (base.mapping.embedding, base.mapping.head)
    stored, originals = (
        {name: kind[name].folder.read(kind[name].name) for name in pair if name in kind}
        for kind in (tensors.whole, tensors.originals)
    )
    copies = {} if config.ensure_weight_tying else {name: stored[name] for name in pair if name in saved}
    if len(copies) == len(pair):
        return copies[pair[0]], copies[pair[1]]
    # Of several values for the shared table, the last that PEFT loads stays.
    values = [*originals.values(), *(table for name, table in stored.items() if name not in copies)]
    (unsaved, *_) = (name for name in pair if name not in copies)
    shared = values[-1] if values else _base_table(base, unsaved, vocab, folder)
    return copies.get(pair[0], shared), copies.get(pair[1], shared)


def _base_table(base: ModelSource, name: str, vocab: int, folder: Path) -> torch.Tensor:
    """The base's embedding or head, cut to `vocab` rows as resize_token_embeddings cuts it."""
    mapping, decoder = base.mapping, base.architecture.decoder
    if vocab > decoder.vocab:
        part = "head" if name == mapping.head else "embedding"
        raise UserError(
            f"{folder} holds a {'tied ' * decoder.tied}table that was resized from {decoder.vocab} to {vocab} rows, "
            f"but it came without its {part}, so that {mapping.live_name(name)} has no values for the new rows. "
            "Save the adapter with save_embedding_layers=True, or with both tables in modules_to_save."
        )
    (table,) = (rule for rule in tables(mapping) if name in rule.sources or decoder.tied)
    return read_whole(base.weights.fill, table.key, table.shape)[:vocab]


def _with_token_rows(
    source: ModelSource, folder: Path, indices: list[int] | dict[str, list[int]], rows: Tensors
) -> ModelSource:
    if not (rows or indices):
        return source
    mapping, tied = source.mapping, source.architecture.decoder.tied
    by_module = indices if isinstance(indices, dict) else {mapping.embedding.removesuffix(".weight"): indices}
    ids = tuple(next(iter(by_module.values()), ()))
    listed = {
        name
        for name in (mapping.embedding, mapping.head)
        for spelling in (name, mapping.live_name(name))
        if f".{spelling}".endswith(tuple(f".{module}.weight" for module in by_module))
    }
    if not ids or any(tuple(each) != ids for each in by_module.values()) or (tied and mapping.embedding not in listed):
        raise UserError(
            f"In {folder}, trainable_token_indices must list the same tokens for the embedding and the head."
        )
    rules = {table.key: rule for rule, table in row_rules(mapping, ids) if listed & table.sources.keys()}
    head = mapping.head.removesuffix("weight")  # if tied, its rows would be a copy
    given = Supplied({name: each for name, each in rows.items() if not (tied and name.startswith(head))})
    check_tensors(given, replace(mapping, rules=list(rules.values()), usual_name=str), False, folder, ADAPTER_CONFIG)

    def stored_rows(table: str) -> dict[int, torch.Tensor]:
        grown = range(source.architecture.decoder.vocab, max(ids) + 1)
        start = dict.fromkeys(grown, mean_row(source, table, grown.start)) if grown else {}
        return start | (dict(zip(ids, given.read(rules[table].rows[0].name), strict=True)) if table in rules else {})

    return with_rows(source, source.location.files, max(ids) + 1, ids, stored_rows)
