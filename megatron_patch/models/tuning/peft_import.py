"""Reading an adapter in PEFT's format on top of its base model."""

import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from megatron_patch.checkpoint.blocks import read_whole
from megatron_patch.checkpoint.huggingface import ADAPTER_CONFIG, ADAPTER_FILE, SafetensorsFolder
from megatron_patch.config.types import Count, Fraction, Positive
from megatron_patch.errors import UserError
from megatron_patch.files import read_json
from megatron_patch.models.assembly import Borrowed, Supplied, assembled, patched_files
from megatron_patch.models.registry import LOCATOR, LOCATOR_FILE
from megatron_patch.models.source import ModelSource, untied
from megatron_patch.models.tuning.adapter import Adapter, linear_modules
from megatron_patch.models.tuning.peft_export import INPUT_FILE, INPUT_KEYS, PREFIX
from megatron_patch.models.tuning.rows import row_rules, tables
from megatron_patch.models.tuning.selection import EMBEDDING_KEY
from megatron_patch.models.tuning.tokens import fitting_tokenizer, mean_row, vocab_patch, with_rows
from megatron_patch.models.weights import Routed, StoredWeights, check_tensors

#: Settings that change what an adapter computes.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "rank_pattern", "alpha_pattern", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  #: the other initialisations also change its weights

_ADAPTERS_OWN = (
    "*token*.json",
    "*.model",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "*processor*.json",
    LOCATOR_FILE,
)

type Tensors = dict[str, torch.Tensor | Borrowed]


class _Numbers(BaseModel):
    """With PEFT's defaults."""

    r: Count = 8
    lora_alpha: Positive = 8
    lora_dropout: Fraction = 0.0


def adapter_base(folder: Path) -> str:
    if not (base := read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")):
        raise UserError(f"{folder / ADAPTER_CONFIG} names no base model. Give one with --base, or as model.path.")
    return str(base)


def with_adapter(base: ModelSource, base_path: str, folder: Path) -> ModelSource:
    settings = _read_settings(folder)
    if not (folder / ADAPTER_FILE).exists():
        raise UserError(f"{folder} has no {ADAPTER_FILE}. If its weights are pickled, save them again with PEFT.")
    stored = SafetensorsFolder(folder, ADAPTER_FILE)
    named: Tensors = {
        base.mapping.usual_name(re.sub(r"(\.token_adapter)?\.base_layer\.", ".", name.removeprefix(PREFIX))): Borrowed(
            stored, name
        )
        for name in stored.tensors
    }
    factors = {name: each for name, each in named.items() if ".lora_" in name}
    rows = {name: each for name, each in named.items() if ".token_adapter." in name}
    whole = {name: each for name, each in named.items() if name not in factors | rows}

    source = _with_whole_tensors(base, folder, whole)
    trained = [rule.key for rule in source.mapping.rules if whole.keys() & rule.sources.keys()]
    source = _with_token_rows(source, folder, settings.get("trainable_token_indices"), rows)
    if (folder / "tokenizer_config.json").exists():
        fitting_tokenizer(source, folder)
    hosts, modules = linear_modules(source.mapping), {re.sub(r"\.lora_.*", "", name) for name in factors}
    if unknown := sorted(modules - hosts.keys()):
        raise UserError(
            f"{folder} adapts {unknown[0]}, which is no linear layer in the decoder, tower or projector of "
            f"{base_path}. Check that this is its base, or merge it with PEFT first."
        )
    rank, alpha = settings["r"], settings["lora_alpha"]
    adapter = Adapter(
        rank=rank,
        alpha=alpha * math.sqrt(rank) if settings.get("use_rslora") else alpha,  # the same scale
        dropout=settings["lora_dropout"],
        modules=tuple(module for module in hosts if module in modules),
        base=base_path,
        trained=tuple(trained),
    )
    own = replace(source.mapping, rules=[rule for rule, _ in adapter.rules(source.mapping)], usual_name=str)
    check_tensors(Supplied(factors), own, False, folder)
    return replace(source, adapter=adapter, weights=Routed(StoredWeights(own, Supplied(factors)), source.weights))


def _read_settings(folder: Path) -> dict[str, Any]:
    path = folder / ADAPTER_CONFIG
    if not path.exists():
        raise UserError(f"{folder} has no {ADAPTER_CONFIG}. Give the folder of a PEFT adapter.")
    settings = read_json(path)
    found = [key for key in _UNSUPPORTED if settings.get(key)]
    found += ["peft_type"] * (str(settings.get("peft_type")).upper() != "LORA")
    found += ["init_lora_weights"] * (settings.get("init_lora_weights", True) not in _KEEP_THE_BASE)
    if found:
        raise UserError(
            f"{path} has {found[0]}={settings.get(found[0])}, and only plain LoRA is supported. "
            "Merge it with PEFT, and give the merged model."
        )
    try:
        return settings | _Numbers.model_validate(settings).model_dump()
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(f"{path} has {fault['loc'][0]}={fault['input']!r}. {fault['msg']}.") from None


def _with_whole_tensors(base: ModelSource, folder: Path, whole: Tensors) -> ModelSource:
    """The base under the adapter's tokenizer and processor files, with the modules that the adapter saved whole."""
    mapping, decoder = base.mapping, base.architecture.decoder
    inputs = read_json(folder / INPUT_FILE) if (folder / INPUT_FILE).exists() else {}
    files = patched_files(
        base.location.files, {"config.json": {key: inputs[key] for key in INPUT_KEYS if key in inputs}}
    )
    for file in {file for pattern in _ADAPTERS_OWN for file in folder.glob(pattern)}:
        shutil.copyfile(file, files / file.name)
    given = Supplied(whole)
    saved_tables = {name: given.read(name) for name in (mapping.embedding, mapping.head) if name in whole}
    if saved_tables and (vocab := len(next(iter(saved_tables.values())))) != decoder.vocab:
        files = patched_files(files, vocab_patch(files, vocab))
    if decoder.tied and saved_tables:
        (table,) = tables(mapping)
        original = read_whole(base.weights.fill, EMBEDDING_KEY, table.shape)[: decoder.vocab]
        embedding, head = (saved_tables.get(name, original) for name in (mapping.embedding, mapping.head))
        if torch.equal(embedding, head):
            whole.pop(mapping.head, None)
            whole[mapping.embedding] = embedding
        else:  # PEFT trains copies of the two apart, unless it is told to keep them tied
            files = patched_files(files, {"config.json": untied(files)})
            whole |= {mapping.embedding: embedding, mapping.head: head}
    for rule in mapping.rules:  # a fused tensor is replaced as one
        if whole.keys() & rule.sources.keys() and rule.sources.keys() - whole.keys():
            fused = read_whole(base.weights.fill, rule.key, rule.shape)
            whole |= {name: tensor for name, tensor in rule.split(fused).items() if name not in whole}
    heads = SafetensorsFolder(folder / LOCATOR) if (folder / LOCATOR_FILE).exists() else None
    beside: Tensors = {name: Borrowed(heads, name) for name in heads.tensors} if heads else {}
    return assembled(files, whole | beside, base, where=folder)


def _with_token_rows(source: ModelSource, folder: Path, indices: Any, rows: Tensors) -> ModelSource:
    if not rows:
        return source
    lists = list(indices.values()) if isinstance(indices, dict) else [indices]
    if not lists[0] or any(each != lists[0] for each in lists):
        raise UserError(
            f"In {folder}, trainable_token_indices must list the same tokens for the embedding and the head."
        )
    ids, given = tuple(lists[0]), Supplied(rows)
    rules = {table.key: rule for rule, table in row_rules(source.mapping, ids) if rule.sources.keys() & rows.keys()}
    if source.architecture.decoder.tied:  # the head's would be a copy
        head = source.mapping.head.removesuffix("weight")
        given = Supplied({name: each for name, each in rows.items() if not name.startswith(head)})
    check_tensors(given, replace(source.mapping, rules=list(rules.values()), usual_name=str), False, folder)

    def stored_rows(table: str) -> dict[int, torch.Tensor]:
        grown = range(source.architecture.decoder.vocab, max(ids) + 1)
        start = dict.fromkeys(grown, mean_row(source, table, grown.start)) if grown else {}
        return start | (dict(zip(ids, given.read(rules[table].rows[0].name), strict=True)) if table in rules else {})

    return with_rows(source, source.location.files, max(ids) + 1, ids, stored_rows)
