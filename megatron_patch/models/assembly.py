"""Models that exist in no one folder: made of other models' tensors, fresh ones, and files written for them."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megatron_patch.checkpoint.descriptions import Patches, copy_descriptions
from megatron_patch.checkpoint.huggingface import SafetensorsFolder, StoredTensor
from megatron_patch.checkpoint.mapping import Region, Rule, as_rows
from megatron_patch.errors import UserError
from megatron_patch.files import scratch_folder
from megatron_patch.models.common.mapping import Mapping
from megatron_patch.models.decoders import decoder_for
from megatron_patch.models.family import family_of
from megatron_patch.models.locate import Location
from megatron_patch.models.source import LANGUAGE_SECTIONS, ModelSource, describe, read_model, untied
from megatron_patch.models.weights import Routed, StoredWeights, check_tensors, fuse_experts, stores_own_head


@dataclass(frozen=True)
class Borrowed:
    """A tensor of another checkpoint, read only when it is needed."""

    folder: SafetensorsFolder
    name: str


type Tensors = dict[str, torch.Tensor | Borrowed]


class Supplied:
    """Reads like a folder of tensors."""

    def __init__(self, supplied: Tensors) -> None:
        self._supplied = supplied
        self.tensors = {
            name: each.folder.tensors[each.name]
            if isinstance(each, Borrowed)
            else StoredTensor(Path(), tuple(each.shape), str(each.dtype).removeprefix("torch."))
            for name, each in supplied.items()
        }

    def read(self, name: str, region: Region = (slice(None),)) -> torch.Tensor:
        each = self._supplied[name]
        if isinstance(each, Borrowed):
            return each.folder.read(each.name, region)
        rows = each.detach()[region[0]]  # first, since a permuted tensor must be copied
        return rows.reshape(as_rows(tuple(rows.shape)))[(slice(None), *region[1:])]

    def read_many(self, names: Iterable[str]) -> Iterator[torch.Tensor]:
        supplied: Iterable[Any] = map(self._supplied.__getitem__, names)
        for folder, group in itertools.groupby(supplied, lambda each: isinstance(each, Borrowed) and each.folder):
            some = list(group)
            yield from folder.read_many(each.name for each in some) if folder else (each.detach() for each in some)


def borrow_language(folder: SafetensorsFolder, model_type: str) -> tuple[dict[str, Borrowed], bool]:
    """A language model's tensors under the names in its rules, and whether its head differs from its embedding."""
    decoder = decoder_for(model_type)
    names = {name: decoder.name_in_rules(name) for name in folder.tensors}
    tables = Mapping([], decoder.embedding, lambda name: names[name] or name, head=decoder.head)
    return {usual: Borrowed(folder, name) for name, usual in names.items() if usual}, stores_own_head(folder, tables)


def patched_files(files: Path, patches: Patches) -> Path:
    copy_descriptions(files, folder := scratch_folder(), patches)
    return folder


def redescribed(source: ModelSource, files: Path) -> ModelSource:
    """The same weights under other files."""
    patches, keys = source.patches, source.patches.get("config.json", {})
    if "tie_word_embeddings" in keys:  # done now, since the patch holds whole sections of the earlier config.json
        files = patched_files(files, {"config.json": untied(files)})
        rest = {key: value for key, value in keys.items() if key not in ("tie_word_embeddings", *LANGUAGE_SECTIONS)}
        patches = patches | {"config.json": rest}
    location = source.location.with_files(files)
    config = location.family.read_config(files)
    architecture, mapping = describe(location, config)
    return replace(
        source, location=location, config=config, architecture=architecture, mapping=mapping, patches=patches
    )


def as_exported(source: ModelSource) -> ModelSource:
    """Under the files that its export would have, with the processor settings of its training."""
    if not source.patches:
        return source
    return redescribed(replace(source, patches={}), patched_files(source.location.files, source.patches))


def renamed_types(earlier: Mapping, types: dict[str, str], later: Mapping) -> dict[str, str]:
    """The types of the same Megatron tensors' sources, under the names of another mapping."""
    known = {earlier.usual_name(name): getattr(torch, dtype) for name, dtype in types.items()}
    known.setdefault(earlier.embedding, known.get(earlier.head))  # a tied pair, saved under its other name
    exact = {
        rule.key: functools.reduce(torch.promote_types, map(known.__getitem__, rule.sources)) for rule in earlier.rules
    }
    return {name: str(exact[rule.key]).removeprefix("torch.") for rule in later.rules for name in rule.sources}


def overlaid(
    source: ModelSource, rules: list[Rule], tensors: Tensors, where: Path | str, config: str = "config.json"
) -> ModelSource:
    """With the values for `rules` taken from `tensors`, which must be just those that the rules name."""
    own, supplied = replace(source.mapping, rules=rules, usual_name=str), Supplied(tensors)
    check_tensors(supplied, own, False, where, config)
    return replace(source, weights=Routed(StoredWeights(own, supplied), source.weights))


def unweighted(files: Path) -> ModelSource:
    """For an estimate: the model that `files` describe, with random values."""
    return replace(read_model(Location(files, family_of(files), None), random_seed=0), in_memory=True)


def assembled(
    files: Path, tensors: Tensors, base: ModelSource | None = None, where: Path | str = "the assembled model"
) -> ModelSource:
    """The model that `files` describe, with `tensors` by their stored names. `base` has any that they leave out."""
    supplied = Supplied(tensors)
    if base is None:
        location = Location(files, family_of(files), None)
        config = location.family.read_config(files)
        architecture, mapping = describe(location, config)
        fused, layout = fuse_experts(supplied, mapping, where)
        check_tensors(fused, mapping, config.tie_word_embeddings, where)
        weights, types = StoredWeights(mapping, fused), {name: tensor.dtype for name, tensor in fused.tensors.items()}
        return ModelSource(
            location, config, architecture, mapping, weights, types, {}, in_memory=True, expert_layout=layout
        )
    source = redescribed(base, files)
    mapping, given = source.mapping, {source.mapping.usual_name(name) for name in tensors}
    kept = {name: dtype for name, dtype in base.tensor_types.items() if mapping.usual_name(name) not in given}
    own = replace(mapping, rules=[rule for rule in mapping.rules if given & rule.sources.keys()])
    check_tensors(supplied, own, False, where)
    inherited = {rule.key: rule.shape for rule in base.mapping.rules}
    for rule in mapping.rules:
        if not given & rule.sources.keys() and inherited.get(rule.key) != rule.shape:
            raise UserError(f"{where} lacks {next(iter(rule.sources))}, or has it in another size.")
    # A tensor that replaces one of the base's keeps that one's name and type in an export.
    known = {mapping.usual_name(name): (name, dtype) for name, dtype in base.tensor_types.items()}
    types = kept | dict(
        known.get(mapping.usual_name(name), (name, each.dtype)) for name, each in supplied.tensors.items()
    )
    return replace(source, weights=Routed(StoredWeights(own, supplied), base.weights), tensor_types=types)
