"""Hugging Face to Megatron and back, in one process and a tensor at a time."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.blocks import whole
from megatron_patch.checkpoint.distributed import write_lazily
from megatron_patch.checkpoint.huggingface import copy_descriptions, write_safetensors
from megatron_patch.checkpoint.manifest import DESCRIPTIONS, Manifest, checksums
from megatron_patch.checkpoint.mapping import Rule, as_rows
from megatron_patch.files import read_json, staged_folder
from megatron_patch.models.common.mapping import HEAD
from megatron_patch.models.source import ModelSource


def write_megatron(source: ModelSource, destination: Path) -> None:
    rules = {rule.key: rule for rule in source.mapping.rules}
    stored = _stored_names(source)
    outlines = {
        key: torch.empty(rule.shape, dtype=_exact_type(source, rule, stored), device="meta")
        for key, rule in rules.items()
    }
    with staged_folder(destination) as folder:
        write_lazily(outlines, lambda key: _read_whole(source, rules[key], outlines[key].dtype), folder)
        copy_descriptions(source.location.files, folder / DESCRIPTIONS, {})
        Manifest(source.tensor_types, source.patches, checksums(folder, folder.rglob("*"))).write(folder)


def write_huggingface(source: ModelSource, destination: Path, dtype: str | None = None) -> None:
    """Keeps the source's tensor names and, unless `dtype` is given, each tensor's type."""
    patches = dict(source.patches)
    if dtype:
        patches["config.json"] = patches.get("config.json", {}) | _type_keys(source, dtype)
    with staged_folder(destination) as folder:
        write_safetensors(_huggingface_tensors(source, dtype), folder)
        copy_descriptions(source.location.files, folder, patches)


def _huggingface_tensors(source: ModelSource, dtype: str | None) -> Iterator[tuple[str, torch.Tensor]]:
    stored = _stored_names(source)
    for rule in source.mapping.rules:
        exact = getattr(torch, dtype) if dtype else _exact_type(source, rule, stored)
        tensors = _split(rule, _read_whole(source, rule, exact))
        for name, shape in rule.sources.items():
            for copy, stored_name in enumerate(stored[name]):
                wanted = getattr(torch, dtype or source.tensor_types[stored_name])
                yield stored_name, tensors[name].view(shape).to(wanted, copy=copy > 0)


def _split(rule: Rule, fused: torch.Tensor) -> dict[str, torch.Tensor]:
    if len(rule.rows) == 1 and rule.shape == as_rows(rule.sources[rule.rows[0].name]):  # spares the embedding a copy
        return {rule.rows[0].name: fused}
    tensors = {name: fused.new_empty(as_rows(shape)) for name, shape in rule.sources.items()}
    for name, region, view in rule.overlaps((0,) * fused.ndim, fused):
        tensors[name][region] = view
    return tensors


def _stored_names(source: ModelSource) -> dict[str, list[str]]:
    """For each name in the rules, those it had in the source. A tied head that was stored makes a second."""
    names = defaultdict(list)
    for name in source.tensor_types:
        usual = source.mapping.usual_name(name)
        names[source.mapping.embedding if usual == HEAD and source.architecture.decoder.tied else usual].append(name)
    return names


def _exact_type(source: ModelSource, rule: Rule, stored: dict[str, list[str]]) -> torch.dtype:
    """A type that holds all of the rule's tensors without loss."""
    types = [getattr(torch, source.tensor_types[name]) for usual in rule.sources for name in stored[usual]]
    return functools.reduce(torch.promote_types, types)


def _read_whole(source: ModelSource, rule: Rule, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.empty(rule.shape, dtype=dtype)
    source.weights.fill([whole(rule.key, tensor)])
    return tensor


def _type_keys(source: ModelSource, dtype: str) -> dict[str, Any]:
    """The config keys that name the weights' type, in whichever spelling and at whichever depth the source has them."""
    config = read_json(source.location.files / "config.json") | source.patches.get("config.json", {})

    def retyped(section: dict[str, Any]) -> dict[str, Any]:
        return {
            key: dtype if key in ("dtype", "torch_dtype") else retyped(value) if isinstance(value, dict) else value
            for key, value in section.items()
        }

    return retyped(config)
