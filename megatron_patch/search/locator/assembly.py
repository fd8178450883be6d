"""Gives a chat model its `[LOC]` token, a new locator, and the rules for that locator's tensors."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.hub import fetch, weights_are_elsewhere
from megatron_patch.checkpoint.huggingface import SafetensorsFolder
from megatron_patch.config.schema import Config, LoraConfig
from megatron_patch.errors import UserError
from megatron_patch.models.assembly import Borrowed, assembled, patched_files
from megatron_patch.models.common.architecture import Architecture
from megatron_patch.models.common.mapping import Mapping, module_rules
from megatron_patch.models.source import ModelSource
from megatron_patch.models.tuning.adapter import linear_modules
from megatron_patch.models.tuning.tokens import add_tokens
from megatron_patch.search.keys import LocatorConfig
from megatron_patch.search.locator.module import PRETRAINED, Locator, read_owl_sizes
from megatron_patch.search.locator.shape import FILE, SIZE_KEYS, TOKEN, LocatorShape, as_stored, read_shape

NAME = "locator"  #: of the module in the last stage, and the start of its tensors' names


def extend(mapping: Mapping, architecture: Architecture, files: Path) -> Mapping:
    shape = read_shape(files)
    if shape.hidden != architecture.decoder.hidden:
        raise UserError(
            f"{files / FILE} is for a decoder of width {shape.hidden}, but config.json has "
            f"{architecture.decoder.hidden}. Keep a locator with the model that it was trained on."
        )
    with torch.device("meta"):
        rules = list(module_rules(NAME, NAME, Locator(shape)))
    parts = {f"{NAME}.": "locator", f"{NAME}.box_head.": "box_head"}
    frozen: tuple[str, ...] = ()
    if shape.encoder_config:
        parts[f"{NAME}.encoder."] = "owl"
        frozen = ("owl", "box_head")
    return replace(
        mapping, rules=[*mapping.rules, *rules], parts=mapping.parts | parts, frozen=(*mapping.frozen, *frozen)
    )


def attach(source: ModelSource, config: Config) -> ModelSource:
    keys = LocatorConfig.of(config)
    sizes: dict[str, Any] = {key: as_stored(value) for key in SIZE_KEYS if (value := getattr(keys, key)) is not None}
    if keys.encoder:
        sizes["encoder_config"], sizes["query_size"] = read_owl_sizes(fetch(keys.encoder, weights=False))
    source = add_tokens(source, [TOKEN])
    token_id = source.location.family.tokenizer(source.location.files).convert_tokens_to_ids(TOKEN)
    by_columns = source.architecture.tower.by_columns
    shape = LocatorShape(token_id=token_id, hidden=source.architecture.decoder.hidden, by_columns=by_columns, **sizes)
    shape.write(files := patched_files(source.location.files, {}))

    with torch.random.fork_rng(devices=[]), torch.device("meta" if source.for_estimate else "cpu"):
        torch.default_generator.manual_seed(config.train.seed)
        tensors: dict[str, torch.Tensor | Borrowed] = dict(Locator(shape).state_dict())
    if keys.encoder and not (source.for_estimate and weights_are_elsewhere(keys.encoder)):
        tensors |= _pretrained(fetch(keys.encoder, weights=True), list(tensors))
    named = {f"{NAME}.{name}": tensor for name, tensor in tensors.items()}
    return assembled(files, named, base=source, where=keys.encoder or "the new locator")


def _pretrained(folder: Path, names: list[str]) -> dict[str, Borrowed]:
    stored = SafetensorsFolder(folder)
    theirs = {
        name: there + name.removeprefix(here)
        for name in names
        for here, there in PRETRAINED.items()
        if name.startswith(here)
    }
    if missing := [name for name in theirs.values() if name not in stored.tensors]:
        raise UserError(
            f"{folder} lacks {missing[0]}. locator.encoder needs a whole OwlViTForObjectDetection, with its heads."
        )
    return {name: Borrowed(stored, there) for name, there in theirs.items()}


def lora_defaults(keys: LoraConfig, mapping: Mapping) -> LoraConfig:
    """V*'s adapter, on the decoder's queries and values, or on the matrix that holds them."""
    fused = [name for name, rule in linear_modules(mapping).items() if re.match(r"decoder\..*linear_qkv", rule.key)]
    return replace(
        keys,
        rank=8 if keys.rank is None else keys.rank,
        dropout=0.05 if keys.dropout is None else keys.dropout,
        targets=keys.targets or [name for name in fused if not name.endswith("k_proj")],
    )
